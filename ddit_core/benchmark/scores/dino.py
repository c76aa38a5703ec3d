"""Extracts DINOv2's patch features, on which the distances are measured."""

import math
import os

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import interpolate

from ...utils.errors import DDiTError, import_optional
from ...utils.progress import ProgressCallback
from .download import get_model_directory
from .metrics import select_frames

REPOSITORY = "facebook/dinov2-small"  # DDIT_DINO names another repository, or a directory
FILES = ("config.json", "model.safetensors")
REMEDY = f"Run it again or, without a connection, set DDIT_DINO to a folder that holds its {' and '.join(FILES)}."
INPUT_SIDES = 224, 448  # multiples of the 14 px patch; an image is resized to the nearer one
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Dino:
    """Runs on the CPU, so that it cannot offload the diffusion model."""

    def __init__(self, progress: ProgressCallback, dtype: torch.dtype = torch.float32) -> None:
        name = os.environ.get("DDIT_DINO", REPOSITORY)
        self.name, path = f"{name} {dtype}", get_model_directory(name, FILES, progress, REMEDY)
        try:
            model = import_optional("transformers").Dinov2Model.from_pretrained(path, attn_implementation="eager")
        except (OSError, SafetensorError) as error:
            raise DDiTError(
                f"Cannot load the model that scores the images from {path} ({error}). Delete it to download it "
                f"again, or set DDIT_DINO to a folder that holds {REPOSITORY}."
            ) from error
        self.model = model.to(dtype)

    @torch.inference_mode()
    def __call__(self, frames: Tensor) -> Tensor:
        """Return [patches, features] for uint8 `frames` [frames, height, width, 3]."""
        side = min(INPUT_SIDES, key=lambda side: abs(side - math.sqrt(frames.shape[1] * frames.shape[2])))
        x = interpolate(select_frames(frames), side, mode="bicubic", antialias=True)
        x = (x - torch.tensor(IMAGENET_MEAN).view(3, 1, 1)) / torch.tensor(IMAGENET_STD).view(3, 1, 1)
        return self.model(x.to(self.model.dtype)).last_hidden_state[:, 1:].flatten(0, 1).float()
