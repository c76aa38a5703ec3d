"""The method that ComfyUI's own nodes can build: a half-size run, a pixel upscale, and a short second run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.sample
import comfy.utils
import torch
from torch import Tensor

from ..models.base import ModelFamily
from ..ops.resize import get_spatial_shape
from ..ops.shapes import downscale_shape
from ..planning.sigmas import SigmaSchedule
from ..utils.errors import DDiTError
from ..utils.options import choice_field, number_field, plain_field, validate_fields

# Takes the noise, the sigmas, the latent, and whether to return the last denoised prediction in place of the output.
type SampleFunction = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


@dataclass(frozen=True)
class TwoPass:
    """The fields are keys of a set-up line. `then` gives the method of MrFlow, and `stop` that of SelfLift."""

    then: str = plain_field("0.5,0.2", "The second run's sigmas, as in ManualSigmas.")
    stop: int = number_field(0, 0, 1000, "If above 0, the second run takes the first's steps after this many.")
    upscale: str = choice_field(("lanczos", "bicubic", "bilinear"), "As in Upscale Image.")

    def __post_init__(self) -> None:
        validate_fields(self)
        if not SigmaSchedule(self.second_sigmas, 1).is_valid:
            raise DDiTError(f"then must fall from 1 or below and stay above 0, such as 0.5,0.2, not {self.then!r}.")

    @property
    def second_sigmas(self) -> list[float]:
        return [*map(float, self.then.split(",")), 0.0]

    def sample_latent(
        self, sample: SampleFunction, family: ModelFamily, vae: Any, sigmas: Tensor, latent: Tensor, seed: int
    ) -> Tensor:
        """Return the output of both runs, at the size of `latent`."""
        shape, second_sigmas = get_spatial_shape(latent), torch.tensor(self.second_sigmas)
        half_size = latent.new_zeros(*latent.shape[:-2], *downscale_shape(shape, 2, 2))
        if self.stop >= len(sigmas) - 1:
            raise DDiTError(f"stop must be less than the {len(sigmas) - 1} steps.")
        if self.stop:
            sigmas, second_sigmas = sigmas[: self.stop + 1], sigmas[self.stop :]
        frames = vae.decode(sample(comfy.sample.prepare_noise(half_size, seed), sigmas, half_size, bool(self.stop)))
        frames = frames.flatten(0, -4).movedim(-1, 1)
        height, width = (side * frames.shape[-1] // half_size.shape[-1] for side in shape)
        frames = comfy.utils.common_upscale(frames, width, height, self.upscale, "disabled").movedim(1, -1)
        noise = comfy.sample.prepare_noise(latent, seed + 1)
        return sample(noise, second_sigmas, family.encode_frames(vae, frames), False)
