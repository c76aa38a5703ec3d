"""Configures and initializes a new adapter: its patch scales, and the sigmas that each is trained on."""

import math
from dataclasses import replace

import torch

from ..adapter.config import AdapterConfig
from ..adapter.layers import Adapter
from ..ops.shapes import LARGE_PATCH_SCALES, format_patch_scale
from ..planning.config import PRESETS
from ..planning.planner import create_plan
from ..planning.sigmas import SigmaSchedule, compute_lowest_sigma, get_simple_sigmas
from ..utils.errors import DDiTError
from .teacher import Teacher

TYPICAL_STEP_COUNTS = (20, 30, 50)
MIN_TRAINING_SIGMA = 0.02  # below it, the velocity is mostly rounding error


def select_patch_scales(teacher: Teacher) -> list[int]:
    """Return the scales of the setting `sizes`. `auto` includes 4p only if a preset or another setting uses it."""
    settings, context, shift = teacher.settings, teacher.context, teacher.shift
    if settings.sizes != "auto":
        return [scale for scale in LARGE_PATCH_SCALES if format_patch_scale(scale) in settings.sizes]
    scales = [scale for scale in LARGE_PATCH_SCALES if context.profile.is_large_enough(context.layout.shape, scale)]
    if not scales:
        raise DDiTError(
            f"At {settings.width} x {settings.height}, large patches see under {context.profile.min_side} px and "
            "are never used. Train at the size that you sample at."
        )
    if settings.form == "paper" or settings.all_noise_levels or settings.floor_4p:
        return scales
    schedules = [SigmaSchedule(get_simple_sigmas(count, shift), shift) for count in TYPICAL_STEP_COUNTS]
    contexts = [replace(context, schedule=schedule) for schedule in schedules]
    plans = [create_plan(preset, context) for preset in PRESETS.values() if preset for context in contexts]
    used_scales = {min(LARGE_PATCH_SCALES), *(step.patch_scale for plan in plans for step in plan.steps)}
    return [scale for scale in scales if scale in used_scales]


def compute_training_min_sigma(teacher: Teacher, min_sigma: float) -> float:
    """Return the lowest sigma to train on, for a patch scale whose steps start above `min_sigma`."""
    lowest_sigma = 0 if teacher.settings.all_noise_levels else compute_lowest_sigma(min_sigma, teacher.shift)
    return max(MIN_TRAINING_SIGMA, lowest_sigma)


def build_adapter_config(teacher: Teacher, patch_scales: list[int], upscaler_width: int) -> AdapterConfig:
    settings, model_min_sigmas = teacher.settings, teacher.context.min_sigmas
    overrides = {2: settings.floor_2p, 4: settings.floor_4p}
    min_sigmas = {scale: overrides[scale] or model_min_sigmas[scale] for scale in patch_scales}
    sigma_range = min(compute_training_min_sigma(teacher, sigma) for sigma in min_sigmas.values()), 1.0
    return AdapterConfig(
        settings.form, teacher.architecture, settings.rank, settings.residual, min_sigmas, model_min_sigmas,
        sigma_range, upscaler_width=upscaler_width, bias_sample=teacher.bias_sample,
    )  # fmt: skip


def initialize_adapter(config: AdapterConfig, seed: int) -> Adapter:
    """Return an adapter whose LoRAs start as peft's do: A is drawn with `seed`, and B is zero."""
    with torch.random.fork_rng(devices=[]):
        adapter = Adapter(config)
    generator = torch.Generator().manual_seed(seed)
    for layers in adapter.scale_layers.values():
        for lora in layers.loras.values():
            torch.nn.init.kaiming_uniform_(lora.lora_A.weight, math.sqrt(5), generator=generator)
    return adapter
