"""Reads the user's reference images."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ...utils.errors import DDiTError
from ...utils.prompts import MAX_PROMPT_COUNT
from ..estimate import GROUP_COUNT

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def list_reference_paths(directory: Path) -> list[Path]:
    """Return the image files in `directory`. Each jackknife group needs at least one."""
    if not directory.is_dir():
        raise DDiTError(f"There is no folder {directory} with reference images.")
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    if not GROUP_COUNT <= len(paths) <= MAX_PROMPT_COUNT:
        requirement = f"References need {GROUP_COUNT} to {MAX_PROMPT_COUNT}"
        raise DDiTError(f"{directory} holds {len(paths)} images ({', '.join(SUFFIXES)}). {requirement}.")
    return paths


def read_reference(path: Path, width: int, height: int) -> Tensor:
    """Return the image at `path`, cropped and resized, as uint8 [1, height, width, 3]."""
    try:
        with Image.open(path) as image:
            resized = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (width, height))
    except (OSError, Image.DecompressionBombError) as error:
        raise DDiTError(f"Cannot read the reference image {path.name}: {error}") from error
    return torch.from_numpy(np.array(resized))[None]
