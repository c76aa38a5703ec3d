"""Edits with a known ground truth for mini-edit, and their scores. Images are uint8 [1, height, width, 3]."""

import math
import random
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, max_pool2d

from ..benchmark.dataset import FeatureExtractor
from ..benchmark.scores.metrics import mse_to_psnr
from .prompts import DEFAULT_SCENE, EDITABLE_SLOTS, SLOTS, parse_prompt
from .scenes import render_scene

TEXTURE_SLOTS = ("finish", "backdrop")  # the model chooses a texture's phase, so these are scored on features
MASK_MARGIN = 8  # px around the edited region: one latent cell
CHANGE_THRESHOLD = 2  # 8-bit levels; a smaller difference is rounding


@dataclass(frozen=True)
class Edit:
    """Replaces the word of `scene` in `slot` with `word`."""

    scene: list[str]
    slot: str
    word: str
    seed: int

    def render_source(self, height: int, width: int) -> Tensor:
        return render_scene(self.scene, height, width, 1, self.seed)

    def render_target(self, height: int, width: int, word: str = "") -> Tensor:
        """Return the ground truth, or the scene with another `word` in the slot."""
        return render_scene(self.scene, height, width, 1, self.seed, **{self.slot: word or self.word})


def draw_edit(prompt: str) -> Edit:
    """Return a random edit of the scene in `prompt`, seeded by its words."""
    scene = parse_prompt(prompt) or DEFAULT_SCENE
    rng = random.Random(seed := zlib.crc32(" ".join(scene).encode()))
    slot = rng.choice(EDITABLE_SLOTS)
    return Edit(scene, slot, rng.choice([word for word in SLOTS[slot] if word not in scene]), seed)


class EditScorer:
    def __init__(self, edit: Edit, height: int, width: int, extract_features: FeatureExtractor) -> None:
        self.edit, self.extract_features, self.source = edit, extract_features, edit.render_source(height, width)
        words = [edit.word, *(word for word in SLOTS[edit.slot] if word != edit.word)]
        self.candidates = [edit.render_target(height, width, word) for word in words]  # the ground truth is first
        is_changed = (self.candidates[0].float() - self.source).abs().amax(-1) > CHANGE_THRESHOLD
        self.mask = max_pool2d(is_changed.float(), 2 * MASK_MARGIN + 1, 1, MASK_MARGIN).bool()
        self.candidate_vectors = torch.stack(list(map(self._embed_edited_region, self.candidates)))

    def _embed_edited_region(self, image: Tensor) -> Tensor:
        if self.edit.slot not in TEXTURE_SLOTS:
            return image[self.mask].flatten().float()
        features = self.extract_features(image)
        return adaptive_avg_pool2d(self.mask.float(), math.isqrt(len(features))).flatten() @ features

    def is_correct(self, image: Tensor) -> bool:
        """Return whether the ground truth is the nearest candidate to `image` inside the mask."""
        return bool((self.candidate_vectors - self._embed_edited_region(image)).norm(dim=1).argmin() == 0)

    def compute_unedited_psnr(self, image: Tensor) -> float:
        """Return the PSNR between `image` and the source outside the mask."""
        return mse_to_psnr(float(((image.float() - self.source)[~self.mask] / 255).square().mean()))

    def compare_images(self, image: Tensor, baseline: Tensor) -> dict[str, float]:
        """Return the scores of `image` by their keys in report.json."""
        scores = {"edit_right": 100.0 * self.is_correct(image)}
        if not self.mask.all():
            psnr = self.compute_unedited_psnr(image)
            scores |= {"kept_psnr": psnr, "kept_psnr_change": psnr - self.compute_unedited_psnr(baseline)}
        return scores
