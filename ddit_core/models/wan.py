"""Wan 2.1 and 2.2, with their image-to-video and VACE variants."""

from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from ..ops.resampler import DCTResampler
from ..planning.profile import ModelProfile, PowerSpectrum
from .base import (
    CONSERVATIVE_SPECTRUM,
    DENOISE_MASK_KEY,
    VIDEO_COSTS,
    AdapterTargets,
    ConditionTransform,
    Conds,
    ModelFamily,
    map_masked_latents,
)

MASK_CHANNELS = 4  # of the mask in c_concat: one per frame of a latent frame


def _map_concat(value: Tensor, transform: ConditionTransform) -> Tensor:
    """Return `value` transformed. Its mask lies before or between the latents, and has values from 0 to 1."""
    parts, latent_channels = [], transform.latent_channels
    while channels := value.shape[1]:
        head = value[:, :MASK_CHANNELS]
        is_mask = channels < latent_channels or (channels % latent_channels and 0 <= head.min() <= head.max() <= 1)
        parts.append(transform.map_mask(head, 1) if is_mask else transform.map_latent(value[:, :latent_channels]))
        value = value[:, parts[-1].shape[1] :]
    return torch.cat(parts, 1)


def _map_vace_context(value: Tensor, transform: ConditionTransform) -> Tensor:
    """Return `value` [batch, control videos, two latents and a mask, frames, height, width] transformed."""
    return map_masked_latents(value.flatten(0, 1), transform, latent_count=2).unflatten(0, value.shape[:2])


def _map_separate_frames(value: Tensor, transform: ConditionTransform) -> Tensor:
    """Return `value` [batch, channels, frames, height, width] transformed. Each frame was encoded by itself."""
    frames = transform.map_latent(rearrange(value, "b c t h w -> (b t) c 1 h w"))
    return rearrange(frames, "(b t) c 1 h w -> b c t h w", b=len(value))


class WanFamily(ModelFamily):
    model_classes: ClassVar[tuple[str, ...]] = ("WAN21", "WAN21_Vace")
    profile = ModelProfile(PowerSpectrum(219.5, 2.42), VIDEO_COSTS)  # the spectrum is the SPEED paper's
    condition_mappers = {
        "c_concat": _map_concat,
        "vace_context": _map_vace_context,
        "reference_latent": lambda value, transform: transform.map_latent(value[:, :, None])[:, :, 0],
        "time_dim_concat": _map_separate_frames,
    }
    adapter_targets: AdapterTargets = AdapterTargets(
        family_name="Wan",
        embed="patch_embedding",
        de_embed="head.head",
        block_lists=("blocks",),
        lora_pattern=r"blocks\.\d+\.ffn\.[02]",
        text_embed="text_embedding.0",
        text_encoders="umt5_xxl, loaded with the type wan",
        training_cfg=5,
    )

    def get_expert_boundary(self, has_image_condition: bool) -> float:
        return 0.9 if has_image_condition else 0.875  # from Wan 2.2's published configurations


class Wan22Family(WanFamily):
    """The 5B model. Its `denoise_mask` input gives each frame a timestep, which is 0 for a start frame."""

    model_classes = ("WAN22",)
    profile = ModelProfile(CONSERVATIVE_SPECTRUM, VIDEO_COSTS)
    condition_mappers = {**WanFamily.condition_mappers, DENOISE_MASK_KEY: lambda value, transform: value}

    def get_expert_boundary(self, has_image_condition: bool) -> float:
        return 0

    def get_latent_sigma(self, x: Tensor, sigma: Tensor, conds: Conds) -> Tensor:
        mask, item_sigma = conds.get(DENOISE_MASK_KEY), super().get_latent_sigma(x, sigma, conds)
        return item_sigma if mask is None else mask.float().mean((1, 3, 4), keepdim=True) * item_sigma

    def downscale_conds(self, resampler: DCTResampler, x: Tensor, sigma: Tensor, conds: Conds) -> dict[str, Any]:
        downscaled = super().downscale_conds(resampler, x, sigma, conds)
        if conds.get(DENOISE_MASK_KEY) is not None:
            frame_sigma, item_sigma = self.get_latent_sigma(x, sigma, conds), self.get_latent_sigma(x, sigma, {})
            downscaled[DENOISE_MASK_KEY] = resampler.shift_sigma(frame_sigma) / resampler.shift_sigma(item_sigma)
        return downscaled
