"""Saves and loads the state from which a stopped run resumes."""

import pickle
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..ops.shapes import LARGE_PATCH_SCALES, format_patch_scale
from ..utils.errors import DDiTError
from ..utils.files import open_atomic
from .settings import TrainingConfig, describe_differences

FORMAT, VERSION = "ddit-checkpoint", 2  # version 1 lacks `loss_scale` and `lifter`
CHECKPOINT_SUFFIX = ".checkpoint"
# The stored key of each field. They are part of the format, and must not change.
CHECKPOINT_KEYS = {
    "training_config": "recipe", "losses": "losses", "adapter": "adapter", "optimizer": "optimizer",
    "loss_scale": "loss_scale", "upscaler": "lifter",
}  # fmt: skip
READ_ERRORS = (RuntimeError, OSError, EOFError, LookupError, TypeError, ValueError, OverflowError)


class UpscalerState(TypedDict, total=False):
    """The state of the latent upscaler's training, which is empty before it starts. The keys are stored."""

    estimates: list[Tensor]  # low-resolution denoised latents
    targets: list[Tensor]  # each of `estimates`, upscaled through the VAE
    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    # These replace the keys above when the training ends.
    tried: int  # the step count
    report: dict[str, Any]  # for the adapter's `training` metadata
    kept: dict[str, Tensor]  # the weights, if their error is acceptable


@dataclass
class Checkpoint:
    training_config: TrainingConfig
    losses: list[dict[int, float]] = field(default_factory=list)  # by step and patch scale
    adapter: dict[str, Tensor] = field(default_factory=dict)  # as Adapter.get_stored_tensors returns them
    optimizer: dict[str, Any] = field(default_factory=dict)
    loss_scale: float = 0.0  # 0 until the training loop sets it
    upscaler: UpscalerState = field(default_factory=UpscalerState)

    def has_trained_module(self, stored_name: str) -> bool:
        """Return whether `adapter` has tensors under `stored_name`, and has taken an optimizer step."""
        return bool(self.losses) and any(key.startswith(f"{stored_name}.") for key in self.adapter)

    @property
    def patch_scales(self) -> list[int]:
        return [scale for scale in LARGE_PATCH_SCALES if self.has_trained_module(format_patch_scale(scale))]


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    values = {CHECKPOINT_KEYS[name]: value for name, value in vars(checkpoint).items()}
    with open_atomic(path) as file:
        try:
            torch.save({"format": FORMAT, "version": VERSION, **values}, file)
        except RuntimeError as error:  # torch's error from closing the archive hides the OSError of the write
            raise error.__context__ or error from None


def load_checkpoint(path: Path, training_config: TrainingConfig) -> Checkpoint:
    """Return the checkpoint in `path`, or an empty one. Raise DDiTError if it differs from `training_config`."""
    if not path.exists():
        return Checkpoint(training_config)
    advice = "choose another name, or delete it to start again."
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes a CRC for each record, and does not verify it
            if damaged_record := archive.testzip():
                raise zipfile.BadZipFile(damaged_record)
        stored = torch.load(path, "cpu", weights_only=True)
        format_name, version = stored["format"], stored["version"]
    except (*READ_ERRORS, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error) as error:
        raise DDiTError(f"{path.name} is damaged or is not a DDiT checkpoint. Restore a copy, {advice}") from error
    if format_name != FORMAT or version not in range(1, VERSION + 1):
        raise DDiTError(f"{path.name} has format version {version}; this release reads up to {VERSION}. Update.")
    values = {name: stored[key] for name, key in CHECKPOINT_KEYS.items() if key in stored}
    if differences := describe_differences(values.pop("training_config"), training_config):
        raise DDiTError(
            f"{path.name} belongs to a run with other settings ({differences}). Restore them to resume it. Or {advice}"
        )
    return Checkpoint(training_config, **values)
