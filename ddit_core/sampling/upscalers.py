"""The upscalers for a late switch, and the choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.sampler_helpers
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..adapter.layers import Adapter
from ..adapter.learned_resampler import MAX_CFG_RATIO, compute_high_frequency_residual
from ..models.base import ModelFamily
from ..ops.resampler import DCTResampler
from ..ops.resize import get_spatial_shape
from ..ops.shapes import UPSCALE_FACTOR, Shape, downscale_shape
from ..ops.upscale import UpscaleFunction, compute_upscale_residual, upscale_with_wraparound
from ..planning.config import ConditionLevel
from ..planning.types import Plan, SamplingContext, UpscalerInfo
from .conditioning import DownscaledConditioning, get_all_conds
from .context import SamplerLatents
from .denoiser import get_adapter
from .vae import resize_through_vae

# The cost of either is under a thousandth of a FLUX.1 evaluation.
LATENT_UPSCALER = UpscalerInfo("the adapter's latent upscaler")
LEARNED_RESAMPLER = UpscalerInfo("the adapter's learned resampler")


def get_guider_models(guider: Any) -> list[ModelPatcher]:
    """Return the models of `guider`. Dual Model CFG Guider has a second one."""
    return [value for value in vars(guider).values() if isinstance(value, ModelPatcher)]


def select_learned_upscaler(guider: Any, context: SamplingContext, has_vae: bool) -> UpscalerInfo | None:
    """Return the upscaler in the adapter of `guider`'s model, or None if there is none or the VAE is better.

    A latent upscaler doubles exactly, so other shapes prefer the VAE. A learned resampler was not trained with
    conditions, ControlNets or a much higher CFG, and its predictions cannot be mixed with those of a model without one.
    """
    adapter, conditions, cfg = get_adapter(guider.model_patcher), context.image_conditions, getattr(guider, "cfg", 1)
    is_divisible = not any(side % (UPSCALE_FACTOR * context.profile.patch_size) for side in context.layout.shape)
    if not (adapter and adapter.latent_upscaler) or (has_vae and not is_divisible):
        return None
    has_controlnet = any(cond.get("control") for cond in get_all_conds(guider))
    is_conditioned = conditions.total_ratio or conditions.level > ConditionLevel.NONE or has_controlnet
    is_in_range = all(
        item and item.learned_resampler and cfg <= MAX_CFG_RATIO * item.config.training.get("cfg", cfg)
        for item in map(get_adapter, get_guider_models(guider))
    )
    return LEARNED_RESAMPLER if is_in_range and not is_conditioned else LATENT_UPSCALER


def get_adapter_scales(context: SamplingContext, plan: Plan, adapter: Adapter) -> set[int]:
    """Return the patch scales at which `plan` uses the layers of `adapter`.

    An upscaler needs the model's own low-resolution prediction, which those layers change.
    """
    if context.upscaler is LEARNED_RESAMPLER:
        return set(adapter.scale_layers)
    if plan.upscale_index is not None:
        return set()
    return adapter.scale_layers.keys() - ({UPSCALE_FACTOR} if adapter.learned_resampler else set())


def iter_adapter_notes(context: SamplingContext, plan: Plan, adapter: Adapter) -> Iterator[str]:
    """Yield why `plan` does not use `adapter`, or why the adapter may not suit the model."""
    if plan.upscale_index is not None and plan.upscaler not in (LATENT_UPSCALER, LEARNED_RESAMPLER):
        yield "the adapter is not used, since the VAE upscales this image"
    elif any(step.patch_scale == UPSCALE_FACTOR for step in plan.steps):
        if adapter.learned_resampler and UPSCALE_FACTOR not in get_adapter_scales(context, plan, adapter):
            yield "the adapter's layers are not used with an image, ControlNet, second model, high CFG or odd size"
        elif adapter.has_different_base:
            yield "the adapter was trained for another checkpoint, and may not suit this one"


@dataclass
class LateSwitchUpscaler:
    """Applies `context.upscaler` to a denoised prediction during one run of `guider`."""

    context: SamplingContext
    family: ModelFamily
    vae: Any
    guider: Any
    model_options: dict[str, Any]
    latents: SamplerLatents
    conditioning: DownscaledConditioning | None = None

    def __call__(self, denoised: Tensor, batch_indices: list[int]) -> Tensor:
        """Return the residual to add to the DCT-upscaled `denoised`. It is 0 outside `batch_indices` and the mask."""
        layout, profile, conditioning = self.context.layout, self.context.profile, self.conditioning
        residual, resampler = torch.zeros_like(denoised), DCTResampler(layout.shape, UPSCALE_FACTOR, profile.patch_size)
        resampler = replace(resampler, pack_size=profile.pack_size)
        merged = conditioning.replace_masked_region(None, denoised, None) if conditioning else denoised
        latent = layout.get_spatial_view(merged)
        if self.context.upscaler is LEARNED_RESAMPLER:
            change = compute_high_frequency_residual(latent[batch_indices], resampler)
        else:
            upscale: UpscaleFunction = self._upscale_latent
            if tiling := self.model_options["transformer_options"].get("seamless_tiling"):
                upscale = partial(upscale_with_wraparound, upscale, tiling=tiling)
            pairs = conditioning.iter_aligned_pairs(latent, batch_indices) if conditioning else ()
            change = compute_upscale_residual(latent[batch_indices], resampler, upscale, pairs)
        layout.get_spatial_view(residual)[batch_indices] = change.to(residual.dtype)
        return residual if self.latents.mask is None else residual * self.latents.mask

    def downscale_conditioning(self) -> DownscaledConditioning:
        """Return the condition images and the init latent, downscaled through the VAE, and keep them for the switch."""

        def downscale_latent(latent: Tensor) -> Tensor:
            shape = downscale_shape(get_spatial_shape(latent), UPSCALE_FACTOR, self.context.profile.patch_size)
            return resize_through_vae(self.family, self.vae, latent.float(), shape)

        (noise, init_latent, mask), conds = self.latents, get_all_conds(self.guider)
        init_latent = torch.zeros_like(noise) if init_latent is None else init_latent
        mappers = self.family.condition_mappers
        self.conditioning = DownscaledConditioning(self.context, conds, mappers, init_latent, mask, downscale_latent)
        self._reload_models()
        return self.conditioning

    def _upscale_latent(self, latent: Tensor, shape: Shape) -> Tensor:
        adapter = get_adapter(self.guider.model_patcher)
        if self.context.upscaler is LATENT_UPSCALER and adapter and adapter.latent_upscaler:
            return adapter.latent_upscaler(latent, shape)
        upscaled = resize_through_vae(self.family, self.vae, latent, shape)
        self._reload_models()
        return upscaled

    def _reload_models(self) -> None:
        """Reload the models that loading the VAE may have offloaded, in the guider's order, with the same reserve."""
        main_model, size = self.guider.model_patcher, self.latents.noise.shape
        for model in get_guider_models(self.guider):
            if model is not main_model and model.model.current_patcher is model:
                comfy.sampler_helpers.prepare_sampling(model, size, {}, model.model_options)
        comfy.sampler_helpers.prepare_sampling(main_model, size, self.guider.conds, self.model_options)
