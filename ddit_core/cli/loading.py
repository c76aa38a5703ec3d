"""Loads a model, its text encoder and its VAE for the command line, through ComfyUI's loaders."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from safetensors import SafetensorError

from ..demo.families import MINI_FAMILIES
from ..demo.models import build_mini_config, create_patcher, load_demo
from ..utils.comfyui import override_attributes
from ..utils.errors import DDiTError
from ..utils.options import validate_value

BF16_SUFFIX = "-bf16"  # after a mini model's name: three times as fast on a recent CPU
# The entries of unet_config in which FLUX.1-dev and Wan 1.3B differ from the mini models.
FLUX_DEV_CONFIG = {
    "hidden_size": 3072, "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "context_in_dim": 4096,
    "vec_in_dim": 768,
}  # fmt: skip
WAN_1_3B_CONFIG = {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}
RANDOM_MODELS: dict[str, tuple[str, dict[str, Any], int]] = {  # a mini model, config overrides and a text token count
    "random-flux": ("mini-flux", FLUX_DEV_CONFIG, 256),
    "random-wan": ("mini-wan", WAN_1_3B_CONFIG, 512),
}
VAE_DETECTION_SHAPES: dict[str, dict[str, tuple[int, ...]]] = {  # ComfyUI selects a VAE's class by these weights
    "random-flux": {"decoder.conv_in.weight": (512, 16, 3, 3)},
    "random-wan": {
        "decoder.head.0.gamma": (96, 1, 1, 1),
        "decoder.head.2.weight": (3, 96, 3, 3, 3),
        "decoder.middle.0.residual.0.gamma": (384, 1, 1, 1),
        "encoder.conv1.weight": (96, 3, 3, 3, 3),
    },
}


@dataclass(frozen=True)
class RandomClip:
    """Encodes a text as noise that the text seeds."""

    token_count: int

    def tokenize(self, text: str) -> int:
        return sum(text.encode())

    def encode_from_tokens_scheduled(self, seed: int) -> list[list[Any]]:
        context = torch.randn(1, self.token_count, 4096, generator=torch.Generator().manual_seed(seed))
        return [[context, {"pooled_output": context[:, 0, :768]}]]


def create_random_model(config: Any, dtype: torch.dtype, compute_dtype: torch.dtype | None = None) -> ModelPatcher:
    """Return the model of ComfyUI's model `config` with random weights, for timing and for tests of shapes."""
    config.set_inference_dtype(dtype, compute_dtype)
    # Under dynamic VRAM, a layer has no weight until a file is loaded.
    with override_attributes(getattr(comfy, "memory_management", None), aimdo_enabled=False):
        model = config.get_model({}, "")
    _randomize_weights(model.diffusion_model)
    return create_patcher(model)


def create_random_vae(name: str) -> comfy.sd.VAE:
    """Return the full-size VAE of `name`, a key of RANDOM_MODELS, with random weights."""
    logging.disable(logging.WARNING)  # ComfyUI lists every missing weight
    try:
        vae = comfy.sd.VAE({key: torch.zeros(shape) for key, shape in VAE_DETECTION_SHAPES[name].items()})
    finally:
        logging.disable(logging.NOTSET)
    _randomize_weights(vae.first_stage_model)
    return vae


def _randomize_weights(module: torch.nn.Module) -> None:
    generator = torch.Generator(comfy.model_management.get_torch_device()).manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator, device=generator.device)
            values *= (tensor[0].numel() if tensor.ndim > 1 else 100) ** -0.5
            tensor.copy_(values + (tensor.ndim == 1 and not name.endswith("bias")))


def _find_file(name: str, *directory_names: str) -> str:
    candidates = [name, *(folder_paths.get_full_path(directory, name) for directory in directory_names)]
    if path := next((path for path in candidates if path and Path(path).is_file()), None):
        return path
    raise FileNotFoundError(f"There is no file {name}, here or in ComfyUI's {' or '.join(directory_names)} folder.")


def is_wan(model: ModelPatcher) -> bool:
    return type(model.model).__name__.startswith("WAN")


def _load_files(
    name: str, clip_names: Sequence[str], fp8: bool, vae_name: str | None, needs_vae: bool
) -> tuple[ModelPatcher, Any, Any]:
    if needs_vae and clip_names and not vae_name:
        raise DDiTError(f"Name the VAE of {name} with --vae.")
    vae_path, vae = vae_name and _find_file(vae_name, "vae"), None
    path, options = _find_file(name, "diffusion_models", "checkpoints"), {"dtype": torch.float8_e4m3fn} if fp8 else {}
    if clip_paths := [_find_file(clip_name, "text_encoders") for clip_name in clip_names]:
        model = comfy.sd.load_diffusion_model(path, options)
        clip_type = comfy.sd.CLIPType.WAN if is_wan(model) else comfy.sd.CLIPType.FLUX
        clip = comfy.sd.load_clip(clip_paths, clip_type=clip_type)
    else:
        output_vae = needs_vae and not vae_path
        model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(path, output_vae=output_vae, model_options=options)
        if clip is None:
            raise DDiTError(f"{name} holds no text encoder. Name its files with --clip.")
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(vae_path)) if vae_path else vae
    if needs_vae:
        vae.throw_exception_if_invalid()  # type: ignore[union-attr]
    return model, clip, vae


@torch.inference_mode()
def load_models(
    name: str, clip_names: Sequence[str], fp8: bool, shift: float | None, vae_name: str | None = None,
    needs_vae: bool = False,
) -> tuple[ModelPatcher, Any, Any]:  # fmt: skip
    """Return the model `name`, its text encoder and its VAE. The VAE of a random model is None."""
    clip: Any
    if (mini_name := name.removesuffix(BF16_SUFFIX)) in MINI_FAMILIES:
        model, clip, vae = load_demo(mini_name, torch.bfloat16 if name.endswith(BF16_SUFFIX) else None)
    elif name in RANDOM_MODELS:
        dtypes = (torch.float8_e4m3fn, torch.bfloat16) if fp8 else (torch.bfloat16, None)
        mini_name, overrides, token_count = RANDOM_MODELS[name]
        model = create_random_model(build_mini_config(mini_name, **overrides), *dtypes)
        clip, vae = RandomClip(token_count), None
    else:
        try:
            model, clip, vae = _load_files(name, clip_names, fp8, vae_name, needs_vae)
        except DDiTError:
            raise
        except (RuntimeError, ValueError, SafetensorError) as error:
            names = ", ".join(filter(None, [name, *clip_names, vae_name]))
            raise DDiTError(f"ComfyUI cannot load {names}: {error}") from error
    if shift is not None:
        from comfy_extras.nodes_model_advanced import ModelSamplingSD3  # it imports ComfyUI's nodes, which is slow

        validate_value("shift", shift, {"min": 0.01, "max": 100})
        multiplier = float(model.get_model_object("model_sampling").timestep(torch.ones(())))
        model = ModelSamplingSD3().patch(model, shift, multiplier)[0]
    return model, clip, vae


def format_peak_memory(model: ModelPatcher) -> str:
    if model.load_device.type != "cuda":
        return ""
    return f", at most {torch.cuda.max_memory_allocated(model.load_device) / 2**30:.1f} GiB of GPU memory"
