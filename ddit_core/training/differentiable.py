"""Builds a shallow copy of the frozen model through which gradients can pass."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..adapter.adapted_model import ForwardWrapper, LayerWrappers, copy_module
from ..models.base import get_diffusion_model
from ..utils.errors import DDiTError


def _is_quantized(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _to_non_inference_tensor(tensor: Tensor | None) -> Any:
    """Return a tensor that shares the memory of `tensor`, can be saved for backward, and requires no gradient."""
    if tensor is None or _is_quantized(tensor):  # a quantized tensor gives a new weight on each call
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.size(), tensor.stride())
    if type(tensor) not in (Tensor, nn.Parameter):  # GGUF keeps its format in attributes
        alias = alias.as_subclass(type(tensor))
        alias.__dict__.update(tensor.__dict__)
    return alias


def _apply_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """Return `layer(x)`. ComfyUI's fp8 matmul has no backward, and is used only for an `x` of 2 or 3 axes."""
    output = layer(x[None, None])[0, 0] if hasattr(layer, "scale_weight") else layer(x)
    if x.requires_grad and not output.requires_grad:
        raise DDiTError(f"This model's {type(layer).__name__} layers pass no gradient. Load it with another loader.")
    return output


def _copy_recursively(module: nn.Module, device: torch.device) -> nn.Module:
    copy: Any = copy_module(module)
    copy._parameters = {name: _to_non_inference_tensor(tensor) for name, tensor in module._parameters.items()}
    copy._buffers = {name: _to_non_inference_tensor(tensor) for name, tensor in module._buffers.items()}
    copy._modules |= {
        name: _copy_recursively(child, device) for name, child in copy._modules.items() if child is not None
    }
    weight = module._parameters.get("weight")
    if weight is not None and hasattr(module, "weight_function") and (_is_quantized(weight) or weight.device != device):
        # A weight function makes ComfyUI dequantize. The clone outlives the transfer buffer of an offloaded weight.
        copy.weight_function = [*copy.weight_function, torch.clone]
    return ForwardWrapper(copy, _apply_linear) if hasattr(module, "in_features") else copy


def make_differentiable(base_model: Any, device: torch.device) -> Any:
    """Return a copy of `base_model` without inference tensors. It is valid until ComfyUI next moves the weights."""
    copy = copy_module(base_model)
    copy.diffusion_model = _copy_recursively(get_diffusion_model(base_model), device)
    return copy


def apply_pytorch_attention(_default_attention: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """An `optimized_attention_override`, since the kernel that ComfyUI was started with may have no backward."""
    return attention_pytorch(*args, **kwargs)


def _call_with_cloned_tokens(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call `layer` on clones, since blocks modify in place the tokens that autograd has saved for backward."""

    def clone_tokens(value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) and value.ndim == 3 else value

    return layer(*map(clone_tokens, args), **{name: clone_tokens(value) for name, value in kwargs.items()})


def _call_with_checkpointing(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_call_with_cloned_tokens, block, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def build_training_wrappers(network: nn.Module, checkpointed_lists: tuple[str, ...]) -> LayerWrappers:
    """Return wrappers for the layer norms of `network`, and for each block in the lists at `checkpointed_lists`."""
    modules = dict(network.named_modules())
    norms = [path for path, module in modules.items() if isinstance(module, nn.LayerNorm)]
    blocks = [f"{path}.{name}" for path in checkpointed_lists for name, _ in modules[path].named_children()]
    return dict.fromkeys(norms, _call_with_cloned_tokens) | dict.fromkeys(blocks, _call_with_checkpointing)
