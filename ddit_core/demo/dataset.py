"""The mini models' prompts, ground truth and default settings, for training and comparisons."""

from typing import Any

import torch
from torch import Tensor

from ..benchmark.dataset import Dataset, FeatureExtractor, FrameScorer
from . import prompts
from .edits import EditScorer, draw_edit
from .models import EditClip, MiniClip
from .scenes import render_scene

DEFAULT_SETTINGS: dict[str, dict[str, Any]] = {  # fields of CompareSettings, from MODEL_CARD.md
    "mini-flux": {"width": 512, "height": 512, "cfg": 3.0},
    "mini-edit": {"width": 256, "height": 256, "steps": 20, "cfg": 2.5},
    "mini-wan": {"width": 256, "height": 256, "frames": 17, "steps": 30, "cfg": 2.0},
}


class SceneDataset(Dataset):
    def get_training_prompts(self) -> str:
        return prompts.generate_training_prompts()

    def get_evaluation_prompts(self) -> str:
        return prompts.generate_evaluation_prompts()

    def get_references(self, prompt: str, height: int, width: int, frame_count: int, seed: int) -> Tensor:
        """Return one clip, or three images if `frame_count` is 1."""
        words = prompts.parse_prompt(prompt) or prompts.DEFAULT_SCENE
        seeds = [seed] if frame_count > 1 else [3 * seed % 2**63 + offset for offset in range(3)]
        return torch.cat([render_scene(words, height, width, frame_count, scene_seed) for scene_seed in seeds])


class EditDataset(SceneDataset):
    """A prompt describes the source image, and seeds the choice of its edit."""

    def get_model_prompt(self, prompt: str) -> str:
        return draw_edit(prompt).word

    def get_source_image(self, prompt: str, height: int, width: int) -> Tensor:
        return draw_edit(prompt).render_source(height, width)

    def get_references(self, prompt: str, height: int, width: int, frame_count: int, seed: int) -> Tensor:
        return draw_edit(prompt).render_target(height, width)

    def create_edit_scorer(
        self, prompt: str, height: int, width: int, extract_features: FeatureExtractor
    ) -> FrameScorer:
        return EditScorer(draw_edit(prompt), height, width, extract_features).compare_images


def get_dataset(clip: Any) -> Dataset:
    """Return the dataset whose prompts the text encoder `clip` can read."""
    if isinstance(clip, EditClip):
        return EditDataset()
    return SceneDataset() if isinstance(clip, MiniClip) else Dataset()
