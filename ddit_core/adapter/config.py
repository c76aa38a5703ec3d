"""An adapter's configuration, and the base architecture that it was trained for. The CLI reads it before torch."""

from dataclasses import dataclass, field
from typing import Any

from ..ops.shapes import LARGE_PATCH_SCALES

ADAPTER_SUFFIX = ".safetensors"
FORMS = ("matched", "paper")  # the keys of RESAMPLERS, whose module imports torch
MAX_RANK, MAX_UPSCALER_WIDTH = 512, 1024  # input limits, far above the trainer's defaults


@dataclass(frozen=True)
class Architecture:
    """The dimensions of the base model that an adapter depends on."""

    family_name: str
    hidden_size: int
    latent_channels: int
    input_channels: int  # with those of a concatenated image condition
    patch_size: int
    lora_layers: dict[str, tuple[int, int]]  # input and output features, by layer path

    def __str__(self) -> str:
        layers = f"{len(self.lora_layers)} feed-forward layers"
        return f"{self.family_name} of width {self.hidden_size}, {layers} and {self.input_channels} inputs"


@dataclass(frozen=True)
class AdapterConfig:
    form: str
    architecture: Architecture
    rank: int
    has_residual: bool
    min_sigmas: dict[int, float]  # by each patch scale that the adapter has
    model_min_sigmas: dict[int, float]  # the base model's, at the training resolution
    sigma_range: tuple[float, float]  # of the training
    training: dict[str, Any] = field(default_factory=dict)  # settings and results
    upscaler_width: int = 0  # 0 if it has no latent upscaler
    has_learned_resampler: bool = False  # only adapters from release 0.3.0 have one
    bias_sample: tuple[float, ...] = ()  # identifies the base checkpoint

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise ValueError(f"form must be one of {', '.join(FORMS)}, not {self.form!r}")
        if not 1 <= self.rank <= MAX_RANK:
            raise ValueError(f"rank must be between 1 and {MAX_RANK}, not {self.rank}")
        if not 0 <= self.upscaler_width <= MAX_UPSCALER_WIDTH:
            raise ValueError(f"upscaler_width must be between 0 and {MAX_UPSCALER_WIDTH}, not {self.upscaler_width}")
        if self.has_learned_resampler and not (self.upscaler_width and self.form == "matched"):
            raise ValueError("a learned resampler needs a latent upscaler and the matched form")
        if not self.min_sigmas or not self.min_sigmas.keys() <= set(LARGE_PATCH_SCALES) & self.model_min_sigmas.keys():
            raise ValueError(f"the patch scales must be 2, 4 or both, not {list(self.min_sigmas)}")
        sigmas = [*self.min_sigmas.values(), *self.model_min_sigmas.values(), *self.sigma_range]
        if not all(0 <= sigma <= 1 for sigma in sigmas):
            raise ValueError(f"sigmas must be between 0 and 1, not {sigmas}")

    def adjust_min_sigmas(self, model_min_sigmas: dict[int, float]) -> dict[int, float]:
        """Return `min_sigmas`, raised by as much as this run's `model_min_sigmas` exceed those of the training."""
        return {
            scale: min(1, sigma + max(0, model_min_sigmas[scale] - self.model_min_sigmas[scale]))
            for scale, sigma in self.min_sigmas.items()
        }
