"""The properties of a model that planning needs: costs, token counts and minimum sigmas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..ops.flow import shift_sigma
from ..ops.shapes import LARGE_PATCH_SCALES, Shape, compute_side_ratio, downscale_shape, get_token_grid

SPECTRUM_TOLERANCE = 0.01  # delta in the SPEED paper's rule
# References with r times the image's tokens multiply the cost by (1 + r) ** exponent. Fitted to FLUX.1's FLOPs.
FULL_RESOLUTION_EXPONENT, LOW_RESOLUTION_EXPONENT = 1.2, 0.83


def compute_reference_cost_factor(reference_ratio: float) -> float:
    """Return the factor by which references with `reference_ratio` times the tokens slow a full-resolution call."""
    return (1 + reference_ratio) ** FULL_RESOLUTION_EXPONENT


@dataclass(frozen=True)
class PowerSpectrum:
    """The power of a latent without noise: amplitude * frequency ** -decay."""

    amplitude: float
    decay: float

    def compute_onset_sigma(self, frequency: float) -> float:
        """Return the sigma below which `frequency` emerges from the noise, by the SPEED paper's rule."""
        power = self.amplitude * frequency**-self.decay
        return 1 / (1 + math.sqrt(SPECTRUM_TOLERANCE / (power * (1 + power - SPECTRUM_TOLERANCE))))


@dataclass(frozen=True)
class ModelProfile:
    spectrum: PowerSpectrum
    costs: Mapping[int, float]  # of one evaluation by patch scale, in full-resolution evaluations
    patch_size: int = 2  # latent cells per token side
    pack_size: int = 1  # each latent cell holds a block of this side in its channels
    spatial_downscale_ratio: int = 8  # pixels per latent cell side
    min_side: int = 256  # px: the low-resolution image needs the area of a square with this side
    min_video_side: int = 352  # px: video models are reported to break the scene with a shorter side
    padded: bool = False  # large patches cover a padded latent, as in the paper's adapter form

    def with_references(self, reference_ratio: float) -> "ModelProfile":
        """Return the profile beside references with `reference_ratio` times the tokens, which are downscaled too."""
        factor = (1 + reference_ratio) ** LOW_RESOLUTION_EXPONENT / compute_reference_cost_factor(reference_ratio)
        return replace(
            self, costs={**self.costs, **{scale: self.costs[scale] * factor for scale in LARGE_PATCH_SCALES}}
        )

    def count_tokens(self, shape: Shape, patch_scale: int) -> int:
        downscaled_shape = downscale_shape(shape, patch_scale, self.patch_size, self.padded)
        return math.prod(get_token_grid(downscaled_shape, self.patch_size))

    def is_large_enough(self, shape: Shape, patch_scale: int, min_short_side: float = 0, factor: float = 1) -> bool:
        """Return whether `shape` at `patch_scale` keeps `factor` times `min_side`, and `min_short_side` px."""
        downscaled_shape = downscale_shape(shape, patch_scale, self.patch_size, self.padded)
        height, width = (side * self.spatial_downscale_ratio for side in downscaled_shape)
        return height * width >= (factor * self.min_side) ** 2 and min(height, width) >= min_short_side

    def get_side_ratio(self, shape: Shape, patch_scale: int) -> float:
        return compute_side_ratio(shape, downscale_shape(shape, patch_scale, self.patch_size))

    def compute_min_sigmas(self, shape: Shape, min_shifted_sigma: float = 0.0) -> dict[int, float]:
        """Return, by large patch scale, the sigma below which `shape` loses detail.

        The low-resolution latent's noise level also stays at or above `min_shifted_sigma`.
        """
        min_sigmas = {}
        for scale in LARGE_PATCH_SCALES:
            short_side = min(downscale_shape(shape, scale, self.patch_size))
            frequency = short_side / 2 * self.spatial_downscale_ratio / 8  # the spectra were measured on 8 px cells
            shifted_sigma = max(min_shifted_sigma, self.spectrum.compute_onset_sigma(frequency))
            min_sigmas[scale] = shift_sigma(shifted_sigma, self.get_side_ratio(shape, scale))
        return min_sigmas
