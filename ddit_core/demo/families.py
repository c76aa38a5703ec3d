"""The mini models' families."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..models.base import DEFAULT_VAE_COST, ModelFamily
from ..models.flux import FluxFamily
from ..models.wan import WanFamily
from ..planning.profile import PowerSpectrum
from ..planning.types import VAE_UPSCALER_NAME, Plan, SamplingContext

MIN_VAE_STEP_COUNT = 6  # in a shorter run, the mini's VAE takes longer than the steps that it saves


class MiniFamily(ModelFamily):
    """A mini stands in for a full-size model, so its plans count a connected VAE at its cost beside FLUX.1."""

    full_vae_cost: float = 2.1  # measured on a CPU

    def estimate_vae_cost(self, vae: Any = None, context: SamplingContext | None = None) -> float | None:
        is_short = context is not None and context.schedule.step_count < MIN_VAE_STEP_COUNT
        return vae and (self.full_vae_cost if is_short else DEFAULT_VAE_COST)  # connecting it saves no real time

    def get_notes(self, plan: Plan) -> Iterator[str]:
        if plan.upscaler.name == VAE_UPSCALER_NAME or plan.downscale_cost:
            yield "the speed-up counts the VAE as beside a full-size model; beside this tiny one it takes longer"


class MiniFluxFamily(MiniFamily, FluxFamily):
    # Fitted by eye: 2p runs down to sigma 0.90 at 512 px, and to 0.95 at 256 px.
    profile = replace(FluxFamily.profile, spectrum=PowerSpectrum(20.9, 1.727), min_side=128, min_video_side=0)
    adapter_targets = replace(FluxFamily.adapter_targets, training_cfg=3)


class MiniEditFamily(MiniFluxFamily):
    profile = replace(MiniFluxFamily.profile, min_side=64)  # its 256 px stand for 1024
    adapter_targets = replace(FluxFamily.adapter_targets, training_cfg=2.5)


class MiniWanFamily(MiniFamily, WanFamily):
    profile = replace(WanFamily.profile, min_side=128, min_video_side=0)
    adapter_targets = replace(WanFamily.adapter_targets, training_cfg=2)
    full_vae_cost = 2.3

    def encode_frames(self, vae: Any, frames: Tensor) -> Tensor:
        """Its VAE decodes one frame per latent frame, and encodes every fourth frame as Wan's nodes expect."""
        return vae.encode(frames.repeat_interleave(4, 0))


MINI_FAMILIES = {"mini-flux": MiniFluxFamily, "mini-wan": MiniWanFamily, "mini-edit": MiniEditFamily}
