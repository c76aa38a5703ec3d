"""The mini models as a MODEL, a CLIP and a VAE that ComfyUI's nodes accept."""

from typing import Any

import comfy.latent_formats
import comfy.model_detection
import comfy.model_management
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from einops import rearrange
from safetensors.torch import load_file
from torch import Tensor

from ..models.base import FAMILY_ATTACHMENT
from . import WEIGHTS_DIRECTORY, prompts
from .families import MINI_FAMILIES


class MiniClip:
    """Implements the part of ComfyUI's CLIP that its text nodes use. `width` is that of the model's context."""

    parse_prompt = staticmethod(prompts.parse_prompt)

    def __init__(self, width: int) -> None:
        self.width = width

    def clone(self) -> "MiniClip":
        return self

    def tokenize(self, text: str, **_: Any) -> dict[str, list[str]]:
        words = self.parse_prompt(text)
        return {"l": words, "t5xxl": words}  # the keys that CLIPTextEncodeFlux expects

    def encode_from_tokens_scheduled(
        self, tokens: dict[str, list[str]], add_dict: dict[str, Any] | None = None, **_: Any
    ) -> list[list[Any]]:
        context, pooled = prompts.encode_words(tokens["t5xxl"] or tokens["l"])
        context = torch.nn.functional.pad(context, (0, self.width - prompts.EMBEDDING_WIDTH))
        return [[context, {"pooled_output": pooled, **(add_dict or {})}]]


class EditClip(MiniClip):
    parse_prompt = staticmethod(prompts.parse_edit)


class FrameVAE(comfy.sd.VAE):
    """Mini-Wan's VAE: each latent frame is one image, in Wan's latent format."""

    wan, flux = comfy.latent_formats.Wan21(), comfy.latent_formats.Flux()

    def _decode_frames(self, decode: Any, samples: Tensor) -> Tensor:
        frames = rearrange(self.flux.process_out(self.wan.process_in(samples)), "b c t h w -> (b t) c h w")
        return decode(frames).unflatten(0, (len(samples), -1))

    def _stack_frames(self, frames: Tensor) -> Tensor:
        return self.wan.process_out(rearrange(self.flux.process_in(frames), "t c h w -> 1 c t h w"))

    def decode(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._decode_frames(lambda frames: comfy.sd.VAE.decode(self, frames, *args, **kwargs), samples)

    def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._decode_frames(lambda frames: comfy.sd.VAE.decode_tiled(self, frames, *args, **kwargs), samples)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode every fourth frame of `pixels`, which gives the latent length that Wan's nodes expect."""
        return self._stack_frames(super().encode(pixels[::4]))

    def encode_tiled(self, pixels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._stack_frames(super().encode_tiled(pixels[::4], *args, **kwargs))


def load_mini_weights(name: str) -> dict[str, Tensor]:
    """Return the state dict of the mini model or VAE `name`. Mini-edit's file holds its difference from mini-FLUX."""
    stored = load_file(WEIGHTS_DIRECTORY / f"{name}.safetensors")
    if name != "mini-edit":
        return stored

    def dequantize_difference(key: str) -> Tensor | float:
        if (step := stored.get(f"{key}.step")) is None:
            return stored.get(key, 0.0)
        codes = torch.stack([stored[key] >> 4, stored[key] & 15], -1).flatten(1)  # two 4-bit codes per byte
        return (codes - 7.5) * step.float()

    return {key: weight.float() + dequantize_difference(key) for key, weight in load_mini_weights("mini-flux").items()}


def build_mini_config(name: str, **overrides: Any) -> Any:
    """Return ComfyUI's model config for the mini model `name`, with `overrides` in its unet_config."""
    config = comfy.model_detection.model_config_from_unet(load_mini_weights(name), "")
    config.unet_config |= {"num_heads": 2, **overrides}  # older ComfyUI versions fix FLUX at 24 heads
    return config


def create_patcher(model: Any) -> ModelPatcher:
    return ModelPatcher(model, comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device())


def load_model(name: str, dtype: torch.dtype = torch.float32, compute_dtype: torch.dtype | None = None) -> ModelPatcher:
    weights, config = load_mini_weights(name), build_mini_config(name)
    config.set_inference_dtype(dtype, compute_dtype)
    patcher = create_patcher(config.get_model(weights, "").load_model_weights(weights, ""))
    patcher.set_attachments(FAMILY_ATTACHMENT, MINI_FAMILIES[name])
    return patcher


def load_demo(name: str, dtype: torch.dtype | None = None) -> tuple[ModelPatcher, MiniClip, comfy.sd.VAE]:
    is_video = name == "mini-wan"
    vae = (FrameVAE if is_video else comfy.sd.VAE)(load_mini_weights("mini-vae"), dtype=dtype)
    clip = (EditClip if name == "mini-edit" else MiniClip)(4096 if is_video else prompts.EMBEDDING_WIDTH)
    return load_model(name, dtype or torch.float32), clip, vae
