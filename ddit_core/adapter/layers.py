"""An adapter's trained layers. Each adds to the resampler's result, and is initialized to zero."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ..ops.resampler import RESAMPLERS, DCTResampler
from ..ops.shapes import UPSCALE_FACTOR, Shape, format_patch_scale
from ..planning.types import UnsupportedStepError
from .config import AdapterConfig
from .latent_upscaler import LatentUpscaler
from .learned_resampler import LearnedResampler, LearnedResamplerLayers

PEFT_PREFIX = "base_model.model"
# Attribute names that differ from their part of a tensor key in adapter files and checkpoints.
STORED_NAMES = {"latent_upscaler": "lifter", "learned_resampler": "lens", "downscale_kernel": "shrinker"}


def _create_zero_linear(in_features: int, out_features: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias, device="meta").to_empty(device=torch.get_default_device())
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _apply_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """Return `layer(x)` in the dtype and on the device of `x`. They differ only in training and under offloading."""
    return linear(x, layer.weight.to(x), None if layer.bias is None else layer.bias.to(x))


def _add_nested_module(root: nn.Module, path: str, module: nn.Module) -> None:
    """Register `module` at the dotted `path` under `root`, creating empty parent modules."""
    *parent_names, name = path.split(".")
    for parent_name in parent_names:
        if not hasattr(root, parent_name):
            root.add_module(parent_name, nn.Module())
        root = root.get_submodule(parent_name)
    root.add_module(name, module)


class LoRA(nn.Module):
    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.lora_A, self.lora_B = _create_zero_linear(in_features, rank), _create_zero_linear(rank, out_features)

    def add_delta(self, output: Tensor, x: Tensor) -> Tensor:
        """Return `output` plus B(A(`x`)), added in place so that no second tensor of that size is allocated."""
        output = output.contiguous()
        low_rank = _apply_linear(self.lora_A, x.flatten(0, -2)).to(output.dtype)
        output.view(-1, output.shape[-1]).addmm_(low_rank, self.lora_B.weight.to(output).T)
        return output


class PatchScaleLayers(nn.Module):
    """The layers for one patch scale. Their attribute names are tensor keys, and the LoRAs have peft's."""

    def __init__(self, config: AdapterConfig, patch_scale: int) -> None:
        super().__init__()
        base = config.architecture
        self.patch_side = patch_scale * base.patch_size
        patch_features = base.latent_channels * self.patch_side**2
        self.embed = _create_zero_linear(patch_features, base.hidden_size)
        self.size_vector = nn.Parameter(torch.zeros(base.hidden_size))
        self.residual = _create_zero_linear(base.hidden_size, base.hidden_size) if config.has_residual else None
        self.de_embed = _create_zero_linear(base.hidden_size, patch_features, bias=True)
        self.loras = {path: LoRA(*features, config.rank) for path, features in base.lora_layers.items()}
        for path, lora in self.loras.items():
            _add_nested_module(self, f"{PEFT_PREFIX}.{path}", lora)


class Adapter(nn.Module):
    def __init__(self, config: AdapterConfig) -> None:
        super().__init__()
        self.config, self.has_different_base = config, False  # the loader compares the base checkpoints
        self.scale_layers = {scale: PatchScaleLayers(config, scale) for scale in config.min_sigmas}
        for scale, layers in self.scale_layers.items():
            self.add_module(format_patch_scale(scale), layers)
        dimensions = config.architecture.latent_channels, config.upscaler_width
        self.latent_upscaler = LatentUpscaler(*dimensions) if config.upscaler_width else None
        self.learned_resampler = LearnedResamplerLayers(*dimensions) if config.has_learned_resampler else None

    def _get_stored_keys(self) -> dict[str, str]:
        return {key: ".".join(STORED_NAMES.get(name, name) for name in key.split(".")) for key in self.state_dict()}

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return the state dict under the keys of adapter files and checkpoints. It shares the weights' memory."""
        return dict(zip(self._get_stored_keys().values(), self.state_dict().values(), strict=True))

    def load_stored_tensors(self, tensors: dict[str, Tensor], assign: bool = False) -> None:
        """Load `tensors`, which has the keys of `get_stored_tensors`."""
        self.load_state_dict({key: tensors[stored] for key, stored in self._get_stored_keys().items()}, assign=assign)

    def create_resampler(self, shape: Shape, patch_scale: int) -> DCTResampler:
        """Return the resampler that the layers of `patch_scale` were trained with, for a latent of `shape`."""
        patch_size = self.config.architecture.patch_size
        if self.learned_resampler and patch_scale == UPSCALE_FACTOR:
            return LearnedResampler(shape, patch_scale, patch_size, layers=self.learned_resampler)
        return RESAMPLERS[self.config.form](shape, patch_scale, patch_size)


class AdapterActivations:
    """Carries tensors through one model call: large patches to the first layer, and a velocity from the last."""

    def __init__(self, layers: PatchScaleLayers) -> None:
        self.layers, self.shape = layers, torch.Size()
        self.tensors: dict[str, Tensor] = {}

    def set_input(self, x: Tensor) -> None:
        self.shape, side = x.shape, self.layers.patch_side
        self.tensors = {"patches": rearrange(x, "b c ... (h p) (w q) -> b (... h w) (c p q)", p=side, q=side)}

    def add_embedding(self, tokens: Tensor) -> Tensor:
        """Return the model's `tokens` [batch, image and reference tokens, features] plus the patches' embedding."""
        patches = self.tensors.pop("patches").to(tokens)
        embedding = _apply_linear(self.layers.embed, patches) + self.layers.size_vector.to(tokens)
        tokens = tokens + pad(embedding, (0, 0, 0, tokens.shape[1] - embedding.shape[1])).to(tokens)
        self.tensors["embedded"] = tokens.clone()  # the blocks add to their input in place
        return tokens

    def capture_velocity(self, features: Tensor) -> Tensor:
        """Return `features` for the model's last layer, after de-embedding them. Other tokens precede the image's."""
        embedded, token_count = self.tensors.pop("embedded"), math.prod(self.shape[2:]) // self.layers.patch_side**2
        start = features.shape[1] - embedded.shape[1]
        if self.layers.residual is not None:
            features = features + pad(_apply_linear(self.layers.residual, embedded.to(features)), (0, 0, start, 0))
        self.tensors["velocity"] = _apply_linear(self.layers.de_embed, features[:, start : start + token_count])
        return features

    def pop_velocity(self) -> Tensor:
        """Return the term to add to the velocity, in the shape of the input."""
        if "velocity" not in self.tensors:
            raise UnsupportedStepError("another node's patch replaces the model's forward, and skips the adapter")
        side, (height, width) = self.layers.patch_side, self.shape[-2:]
        lengths = {"h": height // side, "w": width // side, "p": side, "q": side}
        velocity = rearrange(self.tensors.pop("velocity"), "b (t h w) (c p q) -> b c t (h p) (w q)", **lengths)
        return velocity.reshape(self.shape).float()
