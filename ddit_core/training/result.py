"""The result of a finished run, which is read from the adapter's `training` metadata."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..adapter.config import AdapterConfig
from ..ops.shapes import PATCH_SCALE_NAMES, format_patch_scale

MIN_CURVE_POINTS, MAX_CURVE_POINTS = 10, 100
MAX_UPSCALER_ERROR_RATIO = 0.5  # of the DCT's error: the upscaler replaces the VAE, so a small gain is not enough


def build_loss_metadata(losses: list[dict[int, float]], compute_error: Callable[[int, bool], float]) -> dict[str, Any]:
    """Return the metadata for `losses` by step and patch scale, and for TrainingLoop.compute_held_out_error."""
    errors, curves = {}, {}
    bin_count = min(len(losses), max(MIN_CURVE_POINTS, min(MAX_CURVE_POINTS, len(losses) // 10)))
    for scale in losses[0]:
        name, bins = format_patch_scale(scale), np.array_split([loss[scale] for loss in losses], bin_count)
        errors[name] = {"adapter": compute_error(scale, True), "built-in": compute_error(scale, False)}
        curves[name] = [float(values.mean()) for values in bins]
    return {"held_out_error": errors, "loss": curves}


class UpscalerErrors(NamedTuple):
    """Mean squared errors on held-out latents, over the variance of the VAE's results."""

    upscaler: float
    dct: float

    @property
    def is_acceptable(self) -> bool:
        return self.upscaler < MAX_UPSCALER_ERROR_RATIO * self.dct

    def __str__(self) -> str:
        warning = "" if self.is_acceptable else "WARNING: the latent upscaler was left out. Raise lifter_steps. "
        return f"{warning}Latent upscaler error {self.upscaler:.3f} against the DCT's {self.dct:.3f}."


@dataclass(frozen=True)
class TrainingResult:
    path: Path
    config: AdapterConfig
    resumed_step: int = 0
    samples_per_second: float | None = None  # of all processes, with the teacher's time; None if no loop ran
    is_exported: bool = False  # saved from a checkpoint with a learned resampler, without an optimizer step

    @property
    def held_out_errors(self) -> dict[str, tuple[float, float]]:
        """The adapter's error and built-in's, by the name of the patch scale."""
        errors = self.config.training["held_out_error"]
        return {scale: (error["adapter"], error["built-in"]) for scale, error in errors.items()}

    @property
    def loss_curves(self) -> dict[str, list[float]]:
        """Empty for adapters of versions 1 and 2, and for exported checkpoints."""
        return self.config.training.get("loss", {})

    @property
    def has_warning(self) -> bool:
        return any(line.startswith("WARNING") for line in self.lines)

    @property
    def lines(self) -> list[str]:
        name, metadata, errors = self.path.name, self.config.training, self.held_out_errors
        is_new = self.samples_per_second is not None or self.is_exported
        lines = [f"Saved {name}." if is_new else f"{name} was trained already, with these settings."]
        if self.config.has_learned_resampler:
            lines.append(
                "WARNING: it has a learned resampler from release 0.3.0, which can give worse images than built-in "
                "and is no longer trained. Choose another name to train an adapter without one."
            )
        if step := metadata.get("completed_steps"):
            total = metadata["steps"]
            lines.append(f"It holds the checkpoint's weights at step {step} of {total}, with no further steps.")
        if worse := " and ".join(PATCH_SCALE_NAMES[scale] for scale in errors if errors[scale][0] > errors[scale][1]):
            lines.append(f"WARNING: it is worse than built-in on {worse}. Train longer, or use built-in.")
        for scale, (error, baseline) in errors.items():
            comparison = f"{error:.4f} against built-in's {baseline:.4f} ({error / baseline - 1:+.0%})"
            lines.append(f"Error on unseen prompts, on {PATCH_SCALE_NAMES[scale]}: {comparison}.")
        if upscaler_errors := metadata.get("lifter_error"):
            lines.append(str(UpscalerErrors(upscaler_errors["lifter"], upscaler_errors["DCT"])))
        return lines + [f"Resumed at step {self.resumed_step}."] * bool(self.resumed_step)

    @property
    def summary(self) -> str:
        return " ".join(self.lines)
