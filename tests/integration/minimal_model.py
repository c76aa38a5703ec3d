"""The model, text encoder and settings with which earlier releases wrote the files in `stored`. None may change."""

from dataclasses import replace

import comfy.supported_models
import torch

from ddit_core.cli.loading import RandomClip, create_random_model
from ddit_core.models.base import FAMILY_ATTACHMENT
from ddit_core.models.flux import FluxFamily

from .graphs import generate_noise
from .tiny_models import build_flux_config

MINIMAL_SETTINGS = {
    "width": 128,
    "height": 128,
    "steps": 4,
    "rank": 1,
    "batch_size": 2,
    "optimizer": "adamw",
    "name": "old",
}
PROMPTS = "a\nb\nc"


class MinimalFamily(FluxFamily):
    profile = replace(FluxFamily.profile, min_side=32)


class MinimalClip(RandomClip):
    def encode_from_tokens_scheduled(self, seed):
        pooled = generate_noise(1, 32, seed=seed)
        return [[generate_noise(1, self.token_count, 32, seed=seed), {"pooled_output": pooled}]]


@torch.inference_mode()
def create_minimal_model():
    config = comfy.supported_models.Flux(build_flux_config(hidden_size=8, num_heads=1, axes_dim=[2, 2, 4]))
    model = create_random_model(config, torch.float32)
    for weight in model.model.diffusion_model.state_dict().values():
        weight.copy_(generate_noise(*weight.shape, seed=weight.numel()) * 0.2)
    model.set_attachments(FAMILY_ATTACHMENT, MinimalFamily)
    return model


def build_minimal_inputs(model=None):
    """Return the trainer node's inputs for the minimal model, or for `model`, which is a patched clone of it."""
    return {"model": model or create_minimal_model(), "clip": MinimalClip(4), "prompts": PROMPTS}
