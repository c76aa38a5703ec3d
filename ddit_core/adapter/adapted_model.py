"""The user's model with an adapter's layers. It is built from shallow copies, so the user's modules never change."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..models.base import AdapterTargets, Conds, ModelFamily, get_diffusion_model
from ..ops.resampler import DCTResampler
from .config import Architecture
from .layers import AdapterActivations, LoRA, PatchScaleLayers

type LayerWrappers = Mapping[str, Callable[..., Any]]  # by module path; each is called as wrapper(layer, *inputs)


def find_adapter_problem(family: ModelFamily) -> str | None:
    """Return why the model of `family` cannot take a trained adapter, or None."""
    if constraint := family.get_flow_constraint():
        return constraint.reason
    return None if family.adapter_targets else "only FLUX and Wan take trained adapters"


def get_adapter_targets(family: ModelFamily) -> AdapterTargets:
    """Return the targets of a `family` for which `find_adapter_problem` is None."""
    assert family.adapter_targets
    return family.adapter_targets


def get_compute_dtype(base_model: Any) -> torch.dtype:
    return base_model.manual_cast_dtype or base_model.get_dtype()


def get_architecture(family: ModelFamily) -> Architecture:
    targets, network, patch_size = get_adapter_targets(family), family.diffusion_model, family.profile.patch_size
    layers = {path: layer for path, layer in network.named_modules() if re.fullmatch(targets.lora_pattern, path)}
    embed, hidden_size = network.get_submodule(targets.embed), network.get_submodule(targets.de_embed).in_features
    input_channels = embed.in_channels if isinstance(embed, nn.Conv3d) else embed.in_features // patch_size**2
    features = {path: (layer.in_features, layer.out_features) for path, layer in layers.items()}
    return Architecture(targets.family_name, hidden_size, family.latent_channels, input_channels, patch_size, features)


def copy_module(module: nn.Module) -> nn.Module:
    """Return a shallow copy of `module` whose children can be replaced."""
    shallow_copy = copy.copy(module)
    shallow_copy._modules = dict(module._modules)
    for name, value in vars(module).items():  # some packs leave their own forward bound to the module
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(shallow_copy)[name] = MethodType(value.__func__, shallow_copy)
    return shallow_copy


class ForwardWrapper(nn.Module):
    """Calls `wrapper(layer, ...)` in place of `layer`, whose weight may be quantized or offloaded."""

    # ComfyUI's linear_input_act reads both. Otherwise it bypasses forward for quantized weights and fp16 accumulation.
    weight, comfy_force_forward = None, True

    def __init__(self, layer: nn.Module, wrapper: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.wrapper = layer, wrapper

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.layer, *args, **kwargs)


def wrap_submodules(module: nn.Module, wrappers: LayerWrappers) -> nn.Module:
    """Return `module` with a ForwardWrapper at each path in `wrappers`. Only their ancestors are copied."""
    child_wrappers: dict[str, dict[str, Callable[..., Any]]] = {}
    for path in filter(None, wrappers):
        child_name, _, child_path = path.partition(".")
        child_wrappers.setdefault(child_name, {})[child_path] = wrappers[path]
    if child_wrappers:
        module = copy_module(module)
        for child_name, nested_wrappers in child_wrappers.items():
            module._modules[child_name] = wrap_submodules(module.get_submodule(child_name), nested_wrappers)
    return ForwardWrapper(module, wrappers[""]) if "" in wrappers else module


def _apply_embed(activations: AdapterActivations, layer: nn.Module, x: Tensor) -> Tensor:
    tokens = layer(x)
    if tokens.ndim == 3:
        return activations.add_embedding(tokens)
    return activations.add_embedding(tokens.flatten(2).mT).mT.reshape(tokens.shape)  # from a convolution


def _apply_de_embed(activations: AdapterActivations, layer: nn.Module, x: Tensor) -> Tensor:
    return layer(activations.capture_velocity(x))


def _apply_lora(lora: LoRA, layer: nn.Module, x: Tensor) -> Tensor:
    return lora.add_delta(layer(x), x)


class AdaptedModel:
    """ComfyUI's `base_model` with `layers`. Training passes `extra_wrappers` for further submodules."""

    def __init__(
        self,
        base_model: Any,
        family: ModelFamily,
        layers: PatchScaleLayers,
        extra_wrappers: LayerWrappers | None = None,
    ) -> None:
        self.family, self.activations, targets = family, AdapterActivations(layers), get_adapter_targets(family)
        wrappers = {path: partial(_apply_lora, lora) for path, lora in layers.loras.items()}
        wrappers[targets.embed] = partial(_apply_embed, self.activations)
        wrappers[targets.de_embed] = partial(_apply_de_embed, self.activations)
        self.model: Any = copy_module(base_model)
        self.model.diffusion_model = wrap_submodules(
            get_diffusion_model(base_model), {**wrappers, **(extra_wrappers or {})}
        )

    def __call__(self, resampler: DCTResampler, x: Tensor, sigma: Tensor, conds: Conds) -> Tensor:
        """Return the denoised prediction for the full-resolution `x`, as ModelFamily.apply_low_resolution does."""
        self.activations.set_input(resampler.tile_input(x, self.family.get_latent_sigma(x, sigma, conds)))
        denoised = self.family.apply_low_resolution(self.model._apply_model, resampler, x, sigma, conds)
        velocity = resampler.untile_velocity(self.activations.pop_velocity())
        return denoised - self.family.get_latent_sigma(x, sigma, {}) * velocity
