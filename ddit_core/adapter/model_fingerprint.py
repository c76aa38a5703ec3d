"""Identifies a model's checkpoint and its LoRAs."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..models.base import ModelFamily
from .adapted_model import get_adapter_targets, get_architecture

BIAS_SAMPLE_SIZE, BIAS_LAYER_COUNT = 256, 16  # fixed by the stored files
STORAGE_DTYPES = (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16, torch.float16)  # least precise first
MAX_MISMATCH_FRACTION = 0.02  # of the sampled values, which may differ by more than rounding explains


def _get_unpatched_bias(family: ModelFamily, path: str) -> list[float]:
    """Return the bias of the layer at `path`. ComfyUI keeps a backup of a tensor that it has merged a LoRA into."""
    backup = family.model.backup.get(f"diffusion_model.{path}.bias")
    return (backup.weight if backup else family.diffusion_model.get_submodule(path).bias).float().tolist()


def sample_biases(family: ModelFamily) -> tuple[float, ...]:
    """Return up to BIAS_SAMPLE_SIZE bias values, which quantized formats keep or only round."""
    paths = list(get_architecture(family).lora_layers)
    paths = paths[:: len(paths) // BIAS_LAYER_COUNT + 1]
    return tuple(bias for path in paths for bias in _get_unpatched_bias(family, path)[: BIAS_SAMPLE_SIZE // len(paths)])


def _compute_rounding_bound(values: Tensor) -> Tensor:
    """Return each value's largest rounding error in the least precise dtype that holds all `values`."""
    dtype = next((dtype for dtype in STORAGE_DTYPES if torch.equal(values.to(dtype).float(), values)), torch.float32)
    spacing = 2 ** values.abs().clamp(min=torch.finfo(dtype).smallest_normal).log2().floor() * torch.finfo(dtype).eps
    return 0.6 * spacing  # half of it, and a margin for a file that was rounded twice


def is_same_checkpoint(first_sample: Sequence[float], second_sample: Sequence[float]) -> bool:
    """Return whether the two results of `sample_biases` can be roundings of the same values."""
    if len(first_sample) != len(second_sample):
        return False
    first, second = torch.tensor(first_sample), torch.tensor(second_sample)
    mismatches = (first - second).abs() > _compute_rounding_bound(first) + _compute_rounding_bound(second)
    return bool(mismatches.float().mean() <= MAX_MISMATCH_FRACTION)


def get_model_fingerprint(family: ModelFamily) -> str:
    """Return the text by which checkpoints identify their model. Its form must not change."""
    bias = _get_unpatched_bias(family, get_adapter_targets(family).de_embed)
    digest = hashlib.sha256(repr([round(value, 3) for value in bias]).encode()).hexdigest()
    return f"{digest[:8]}, shift {family.time_shift:.2f}, {len(family.model.patches)} patched weights"


def _iter_patch_values(patch: Any) -> Iterator[Any]:
    """Yield the strengths in `patch`, and a sample of each of its tensors."""
    if isinstance(patch, Tensor):
        values = patch.detach().flatten()
        yield values[:: len(values) // 61 + 1].float().tolist()
    elif isinstance(patch, int | float):
        yield float(patch)
    elif isinstance(parts := getattr(patch, "weights", patch), list | tuple):
        for part in parts:
            yield from _iter_patch_values(part)


@torch.no_grad()
def get_lora_fingerprint(model: ModelPatcher) -> str:
    """Return a hash of the LoRAs on `model` and their strengths, independent of their order. Checkpoints store it."""
    lines = [f"{key} {list(_iter_patch_values(patch))}" for key, patches in model.patches.items() for patch in patches]
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:8] if lines else "none"
