"""A run's condition latents and init latent, and their low-resolution encodings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..models.base import ConditionMapper, ConditionTransform
from ..ops.resize import get_spatial_shape, resize_latent
from ..planning.types import SamplingContext, UnsupportedStepError

type Cond = dict[str, Any]  # one entry of ComfyUI's processed conditioning


def get_all_conds(guider: Any) -> list[Cond]:
    return [cond for group in guider.conds.values() for cond in group or ()]


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _extract_latents(value: Any, mapper: ConditionMapper, latent_channels: int) -> list[Tensor]:
    """Return the latents in the model input `value`, except the zeros that stand for a missing image."""
    latents: list[Tensor] = []

    def collect_latent(latent: Tensor) -> Tensor:
        latents.append(latent)
        return latent

    with suppress(UnsupportedStepError):  # an unknown layout fails again, and is reported, on the first step
        mapper(value, ConditionTransform(latent_channels, collect_latent))
    return [latent for latent in latents if latent.any()]


def find_condition_latents(
    conds: Sequence[Cond], mappers: Mapping[str, ConditionMapper], latent_channels: int
) -> list[Tensor]:
    """Return the distinct latents in `conds`. The positive and the negative conditioning usually share them."""
    latents: list[Tensor] = []
    for name, value in (item for cond in conds for item in cond["model_conds"].items() if item[0] in mappers):
        for latent in _extract_latents(value.cond, mappers[name], latent_channels):
            if not any(_is_equal(latent, known) for known in latents):
                latents.append(latent)
    return latents


class DownscaledConditioning:
    """A DCT-downscaled latent is not the encoding of a smaller image, so `downscale` makes those through the VAE.

    Each replacement is such an encoding, upscaled by the DCT. Areas and tiles crop it like the original, and a
    low-resolution step's DCT recovers the encoding. `init_latent` and `mask` are the sampler's.
    """

    def __init__(
        self, context: SamplingContext, conds: Sequence[Cond], mappers: Mapping[str, ConditionMapper],
        init_latent: Tensor, mask: Tensor | None, downscale: Callable[[Tensor], Tensor],
    ) -> None:  # fmt: skip
        init_image, self.mask = context.layout.get_spatial_view(init_latent), mask
        channels = init_image.shape[1]
        self.pairs = [(latent, downscale(latent)) for latent in find_condition_latents(conds, mappers, channels)]

        def create_replacement(latent: Tensor, downscaled: Tensor) -> Tensor:
            shape = get_spatial_shape(latent)
            return resize_latent(downscaled, shape, pack_size=context.profile.pack_size).to(latent.dtype)

        def replace_latent(latent: Tensor) -> Tensor:
            return next((create_replacement(*pair) for pair in self.pairs if _is_equal(pair[0], latent)), latent)

        self.replacements = {
            id(value): value._copy_with(mappers[name](value.cond, ConditionTransform(channels, replace_latent)))
            for cond in conds
            for name, value in cond["model_conds"].items()
            if name in mappers and _extract_latents(value.cond, mappers[name], channels)
        }
        self.init_residual = None  # the init latent's replacement, less the init latent
        if context.image_conditions.has_init_latent:
            self.init_residual = torch.zeros_like(init_latent)
            residual = create_replacement(init_image, downscale(init_image)) - init_image
            context.layout.get_spatial_view(self.init_residual).copy_(residual)

    def replace_conditions(self, cond: Cond) -> Cond:
        inputs = {name: self.replacements.get(id(value), value) for name, value in cond["model_conds"].items()}
        return cond | {"model_conds": inputs}

    def replace_init_latent(self, x: Tensor, sigma: float) -> Tensor:
        """Return the first `x` of img2img at `sigma`, with the init latent replaced inside the mask."""
        if self.init_residual is None:
            return x
        return x.add(self.init_residual * (1 if self.mask is None else self.mask), alpha=1 - sigma)

    def replace_masked_region(self, model: Any, x: Tensor, sigma: Tensor | None) -> Tensor:
        """Return `x` with the init latent replaced outside the mask. `sigma` is None for a denoised prediction."""
        residual = self.init_residual
        if self.mask is None or residual is None or residual.shape != x.shape:  # a context window has other frames
            return x
        if sigma is not None:
            residual = model.scale_latent_inpaint(sigma=sigma, noise=torch.zeros_like(x), latent_image=residual)
        return x + (1 - self.mask) * residual

    def iter_aligned_pairs(self, latent: Tensor, batch_indices: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield those `pairs` that broadcast over `latent` at its height and width, for its `batch_indices`."""
        for pair in self.pairs:
            shape = pair[0].shape
            broadcasts = len(shape) == latent.ndim and all(
                a in (1, b) for a, b in zip(shape, latent.shape, strict=True)
            )
            if broadcasts and shape[-2:] == latent.shape[-2:]:
                original, downscaled = (part.to(latent).expand(len(latent), *part.shape[1:]) for part in pair)
                yield original[batch_indices], downscaled[batch_indices]
