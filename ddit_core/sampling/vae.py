"""Resizes a latent through the VAE, and checks that a VAE belongs to a model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.latent_formats
import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from ..models.base import ModelFamily, get_model_family
from ..ops.shapes import Shape
from ..ops.upscale import resize_frames
from ..utils.errors import DDiTError

MAX_RECONSTRUCTION_ERROR = 0.12  # mean absolute, for colors from 0 to 1: a working VAE stays far below it
MAX_PREVIEW_ERROR = 0.15  # 1 - cosine, between a latent format's preview and the encoded colors
# Latent formats that share their shape, by class name.
SIMILAR_FORMATS = {"Flux": "FLUX.1", "SD3": "SD3", "Wan21": "Wan 2.1 or Qwen-Image", "HunyuanVideo": "HunyuanVideo"}


@contextmanager
def _fork_seeded_rng(device: torch.device) -> Iterator[None]:
    """Some VAEs draw noise. It must neither vary between runs nor change the sampler's draws."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(0)
        if devices:
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)
        yield


def resize_through_vae(family: ModelFamily, vae: Any, latent: Tensor, shape: Shape) -> Tensor:
    """Return `latent` decoded, resized and encoded at `shape`, in the model's scale. This may offload the model."""
    base_model, latents = family.model.model, []
    for item in base_model.process_latent_out(latent).split(1):  # a video VAE encodes one clip at a time
        with _fork_seeded_rng(vae.device):
            frames = vae.decode(item).flatten(0, -4)
            ratio = frames.shape[-2] // item.shape[-1]
            latents.append(family.encode_frames(vae, resize_frames(frames, (shape[0] * ratio, shape[1] * ratio))))
    return base_model.process_latent_in(torch.cat(latents).to(latent))


def validate_vae(model: ModelPatcher, vae: Any) -> Any:
    """Return `vae`, or None if `model` never runs at low resolution. Raise DDiTError if it is not that model's VAE."""
    family = get_model_family(model)
    if family.get_flow_constraint() or not family.patch_size or not family.has_spatial_layout:
        return None
    side = 16 * family.profile.spatial_downscale_ratio
    colors = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
    image, expected_size = interpolate(colors, side).movedim(1, -1), family.get_latent_size(side, side, 1)
    advice = "Connect the VAE that decodes this model's images, or leave DDiT's vae input empty."
    try:
        with torch.inference_mode(), _fork_seeded_rng(vae.device):
            latent = vae.encode(image.clone()).float()
            decoded = vae.decode(latent).flatten(0, -4)[..., :3].cpu()  # an RGBA VAE adds alpha
    except (comfy.model_management.InterruptProcessingException, comfy.model_management.OOM_EXCEPTION):
        raise
    except Exception as error:  # an audio VAE, or one without an encoder, can raise anything
        raise DDiTError(f"This VAE cannot encode an image ({error}). {advice}") from error
    if latent.shape != expected_size:
        raise DDiTError(
            f"This VAE belongs to another model: it turns {side} px into a latent of {list(latent.shape[1:])}, "
            f"and this model needs {list(expected_size[1:])}. {advice}"
        )
    if decoded.shape != image.shape or not (decoded - image).abs().mean() < MAX_RECONSTRUCTION_ERROR:
        raise DDiTError(
            f"This VAE cannot encode: it does not reconstruct a test image. It may be a decoder only. {advice}"
        )
    if model_name := _identify_other_format(family.latent_format, latent.cpu(), colors):
        raise DDiTError(f"This VAE belongs to another model: its latents are those of {model_name}. {advice}")
    return vae


def _identify_other_format(latent_format: Any, latent: Tensor, colors: Tensor) -> str | None:
    """Return the model whose preview factors map `latent` to `colors` far better than those of `latent_format`."""

    def compute_preview_error(candidate_format: Any) -> float:
        cells = candidate_format.process_in(latent).reshape(latent.shape[1], -1)
        preview = torch.tensor(candidate_format.latent_rgb_factors).T @ cells
        target = interpolate(colors, math.isqrt(cells.shape[1]))[0].flatten(1)
        preview, target = ((x - x.mean(1, keepdim=True)).flatten() for x in (preview, target))
        return 1 - float(cosine_similarity(preview, target, 0))

    if type(latent_format).__name__ not in SIMILAR_FORMATS:
        return None
    max_error = min(MAX_PREVIEW_ERROR, compute_preview_error(latent_format) / 3)
    for class_name, model_name in SIMILAR_FORMATS.items():
        candidate = getattr(comfy.latent_formats, class_name)()
        if (
            candidate.latent_dimensions == latent_format.latent_dimensions
            and abs(compute_preview_error(candidate)) < max_error
        ):
            return model_name
    return None
