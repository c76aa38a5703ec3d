"""Plans a set-up for `ddit plan`, from ComfyUI's model classes without their networks."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import comfy.model_base
import comfy.samplers
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher

from ..models.base import REFERENCES_KEY, ModelFamily, get_model_family
from ..ops.shapes import format_patch_scale
from ..planning.config import ConditionLevel, ScheduleConfig
from ..planning.planner import create_plan
from ..planning.types import Constraint, Feature, ImageConditionInfo, SamplingContext
from ..utils.setup_list import SamplerRun, Setup
from .context import build_model_context
from .samplers import get_sampler_info

NO_NETWORK = {"disable_unet_model_creation": True}
PLACEHOLDER_SIZES = {"hidden_size": 3072, "dim": 3072, "in_channels": 4}  # some classes estimate memory from these


@dataclass(frozen=True)
class DryRunResult:
    speedup: float  # over all of the set-up's samplers, weighted by their latents' sizes
    uses_low_resolution: bool
    evaluations: str
    notes: list[str]


@cache
def _get_base_models() -> dict[str, Any]:
    """Return a BaseModel without a network for each of ComfyUI's model classes, by its lower-case name."""
    placeholders = {cls.__name__: family.placeholder_config for cls, family in ModelFamily.registry.items()}
    models: dict[str, Any] = {}
    for config in comfy.supported_models.models:
        unet_config = {**PLACEHOLDER_SIZES, **placeholders.get(config.__name__, {}), **config.unet_config, **NO_NETWORK}
        try:
            model = config(unet_config).get_model({})
        except (KeyError, AttributeError, TypeError, RuntimeError):  # the class needs more from a model file
            continue
        models.setdefault(type(model).__name__.lower(), model)
    return models


@cache
def _get_family(class_name: str, is_video: bool) -> ModelFamily:
    """Return the family of `class_name`. A class that ComfyUI lacks is a flow model with FLUX's or Wan's latents."""
    if (model := _get_base_models().get(class_name)) is None:
        config = comfy.supported_models.WAN21_T2V if is_video else comfy.supported_models.FluxSchnell
        model_type = comfy.model_base.ModelType.FLOW if is_video else comfy.model_base.ModelType.FLUX
        model = comfy.model_base.BaseModel(config(config.unet_config | NO_NETWORK), model_type)
    model.diffusion_model = SimpleNamespace(patch_size=2)  # only the weights give the real one
    return get_model_family(ModelPatcher(model, torch.device("cpu"), torch.device("cpu")))


def _build_context(run: SamplerRun, has_vae: bool) -> SamplingContext:
    family = _get_family(run.model_class.lower(), run.size[2] > 1)
    model, scheduler = (
        family.model.model,
        run.scheduler if run.scheduler in comfy.samplers.SCHEDULER_NAMES else "simple",
    )
    sigmas = comfy.samplers.calculate_sigmas(model.model_sampling, scheduler, run.total_step_count).tolist()
    sigmas, size = sigmas[run.step_indices.start : run.step_indices.stop + 1], family.get_latent_size(*run.size)
    takes_references, conditions = REFERENCES_KEY in model.memory_usage_factor_conds, ImageConditionInfo()
    if run.has_reference and takes_references:
        conditions = ImageConditionInfo(ConditionLevel.REFERENCE, reference_ratio=1, total_ratio=1)
    elif run.has_image_condition:
        conditions = ImageConditionInfo(ConditionLevel.ANY, total_ratio=family.estimate_condition_ratio(size[2]))
    size = size if family.has_spatial_layout else (1, 1, math.prod(size))
    context = build_model_context(family, get_sampler_info(run.sampler), sigmas, size, conditions)
    if run.has_image_condition and not takes_references and type(model).__name__ not in family.model_classes:
        constraint = Constraint(
            Feature.LOW_RESOLUTION, "only a run shows whether this image condition can be downscaled"
        )
        context = replace(context, constraints=(*context.constraints, constraint))
    return context.with_upscalers(None, family.estimate_vae_cost(None, context) if has_vae else None)


def plan_setup(config: ScheduleConfig, setup: Setup, has_vae: bool = False) -> DryRunResult:
    """Return what `config` would do with the sampler runs of `setup`."""
    baseline_cost = cost = 0.0
    uses_low_resolution, descriptions, notes = False, [], list[str]()
    for run in setup.runs:
        plan = create_plan(config, context := _build_context(run, has_vae))
        run_cost = math.prod(run.size) * context.baseline_cost
        baseline_cost, cost = baseline_cost + run_cost, cost + run_cost / plan.compute_speedup(context)
        counts = Counter(format_patch_scale(step.patch_scale) for step in plan.steps if step.evaluate)
        descriptions.append(
            "stock" if plan.is_baseline else ", ".join(f"{n} at {scale}" for scale, n in counts.items())
        )
        uses_low_resolution |= plan.uses_low_resolution
        notes += map(str, plan.constraints)
        if run.has_unknown_condition:
            notes.append(f"{run.condition!r} counts as an image condition")
        if run.model_class.lower() not in _get_base_models():
            notes.append(f"this ComfyUI has no {run.model_class}, so it counts as an unlisted flow model")
        if not plan.is_baseline and run.sampler not in comfy.samplers.SAMPLER_NAMES:
            notes.append(f"this ComfyUI has no sampler {run.sampler}, so it counts as adding no noise")
    return DryRunResult(baseline_cost / cost, uses_low_resolution, " + ".join(descriptions), list(dict.fromkeys(notes)))
