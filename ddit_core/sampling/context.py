"""Builds the planner's SamplingContext from a run that ComfyUI has prepared."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_base
from torch import Tensor

from ..adapter.config import AdapterConfig
from ..models.base import DENOISE_MASK_KEY, REFERENCES_KEY, ConditionMapper, ModelFamily
from ..ops.forecaster import PURE_NOISE_SIGMA
from ..planning.config import ConditionLevel
from ..planning.sigmas import SigmaSchedule, compute_lowest_sigma
from ..planning.types import Constraint, Feature, ImageConditionInfo, SamplerInfo, SamplingContext
from .compatibility import find_effect_changes, find_other_accelerator
from .conditioning import Cond, find_condition_latents, get_all_conds
from .controlnet import can_downscale_controlnet, is_controlnet_active, is_in_sigma_range, iter_controlnets
from .samplers import identify_sampler
from .step_caches import StepCaches


class SamplerLatents(NamedTuple):
    noise: Tensor
    init_latent: Tensor | None
    mask: Tensor | None

    def split_mask(self) -> Sequence[Tensor | None]:
        """Return the noise mask of each batch item, or None for each."""
        count = len(self.noise)
        return [None] * count if self.mask is None else self.mask.expand(count, *self.mask.shape[1:]).split(1)


def build_model_context(
    family: ModelFamily, sampler: SamplerInfo, sigmas: Sequence[float], latent_size: Sequence[int],
    conditions: ImageConditionInfo, stream_sizes: Sequence[Sequence[int]] = (),
) -> SamplingContext:  # fmt: skip
    """Return the context without other nodes and upscalers. `stream_sizes` are those within a packed latent."""
    schedule, layout = SigmaSchedule(sigmas, family.time_shift), family.get_latent_layout(latent_size, stream_sizes)
    constraints = [family.get_flow_constraint(), sampler.constraint]
    if family.predicts_whole_steps:
        reason = "this model predicts each whole step, so it must run every step at its own sigmas"
        constraints.append(Constraint(Feature.ALL, reason))
    if not schedule.is_valid:
        constraints.append(Constraint(Feature.ALL, "the sigmas do not fall steadily from 1 or below"))
    if len(latent_size) < 4 and not layout.video_shape:
        constraints.append(Constraint(Feature.LOW_RESOLUTION, "the latent holds audio, or is not an image"))
    elif not family.patch_size:
        constraints.append(Constraint(Feature.LOW_RESOLUTION, "the model does not say that it has square patches"))
    # A run that stops above sigma 0 may be that of a high-noise expert.
    boundary = 0 if schedule.ends_at_zero else family.get_expert_boundary(conditions.level > ConditionLevel.NONE)
    min_sigmas = family.profile.compute_min_sigmas(layout.shape, boundary)
    return SamplingContext(
        schedule, sampler, family.profile.with_references(conditions.reference_ratio), layout, min_sigmas,
        image_conditions=conditions, adapter_min_sigma=compute_lowest_sigma(min(min_sigmas.values()), schedule.shift),
        constraints=tuple(filter(None, constraints)),
    )  # fmt: skip


def build_sampling_context(
    family: ModelFamily, guider: Any, sampler: Any, sigmas: Tensor, model_options: dict[str, Any],
    latents: SamplerLatents, adapter: AdapterConfig | None,
) -> SamplingContext:  # fmt: skip
    """Return the context, without upscalers, for the arguments of a SAMPLER_SAMPLE wrapper."""
    conds = get_all_conds(guider)
    inputs = [(name, getattr(value, "cond", None)) for cond in conds for name, value in cond["model_conds"].items()]
    image_names = {name for name, value in inputs if name != "attention_mask" and _contains_image(value)}
    size, stream_sizes = latents.noise.shape, dict(inputs).get("latent_shapes") or ()
    item_size = family.get_latent_layout(size, stream_sizes).video_shape or size[1:]
    conditions = _get_image_condition_info(family, conds, image_names, latents, float(sigmas[0]), item_size)
    context = build_model_context(family, identify_sampler(sampler), sigmas.tolist(), size, conditions, stream_sizes)
    if context.get_constraint(Feature.ALL):
        return context
    if adapter:
        profile, min_sigmas = replace(context.profile, padded=adapter.form == "paper"), context.min_sigmas
        context = replace(context, profile=profile, min_sigmas=adapter.adjust_min_sigmas(min_sigmas))
        context = replace(context, adapter_min_sigma=adapter.sigma_range[0])

    reasons = [*_check_model_inputs(family, inputs, image_names, latents, context.profile.padded)]
    reasons += _check_other_nodes(model_options, conds, image_names)
    constraints = [*context.constraints, *(Constraint(Feature.LOW_RESOLUTION, reason) for reason in reasons)]
    if name := find_other_accelerator(model_options):
        constraints.append(Constraint(Feature.ALL, f"another accelerator ({name}) already skips steps in this graph"))
    for name in StepCaches(model_options).get_names():
        constraints.append(Constraint(Feature.SKIPPING, f"{name} already skips steps; remove it for full speed"))

    sigma_values = context.schedule.sigmas
    states = [[_get_cond_state(cond, sigma) for cond in conds] for sigma in sigma_values[:-1]]
    changes = {index for index in range(1, len(states)) if states[index] != states[index - 1]}
    guider_values = {name: value for name, value in vars(guider).items() if isinstance(value, float | tuple)}
    roots = [model_options, guider_values, getattr(sampler, "extra_options", None)]
    changes |= find_effect_changes(
        roots, sigma_values, family.model.get_model_object("model_sampling").percent_to_sigma
    )
    return replace(context, change_indices=frozenset(changes), constraints=tuple(constraints))


def _get_image_condition_info(
    family: ModelFamily, conds: Sequence[Cond], image_names: set[str], latents: SamplerLatents, first_sigma: float,
    item_size: Sequence[int],
) -> ImageConditionInfo:  # fmt: skip
    def compute_ratio(mappers: Mapping[str, ConditionMapper], conds: Sequence[Cond]) -> float:
        condition_latents = find_condition_latents(conds, mappers, item_size[0])
        return sum(latent[0].numel() for latent in condition_latents) / math.prod(item_size)

    mappers = family.condition_mappers
    reference_ratio = compute_ratio({name: mappers[name] for name in mappers.keys() & {REFERENCES_KEY}}, conds[:1])
    level = ConditionLevel.REFERENCE if reference_ratio and image_names == {REFERENCES_KEY} else ConditionLevel.ANY
    # Without added noise, the latent is another sampler's x and not an image.
    is_visible = latents.mask is not None or (first_sigma < PURE_NOISE_SIGMA and bool(latents.noise.any()))
    has_init_latent = is_visible and latents.init_latent is not None and bool(latents.init_latent.any())
    total_ratio = compute_ratio(mappers, conds) + has_init_latent
    return ImageConditionInfo(
        level if image_names else ConditionLevel.NONE, reference_ratio, has_init_latent, total_ratio
    )


def _contains_image(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_contains_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.ndim >= 4


def _may_index_tokens(value: Any) -> bool:
    """Return whether the model input `value` is a precomputed structure, such as UltraTex's `token_keep`.

    Those are excluded before sampling: on CUDA an index out of range is a device-side assert, which no retry survives.
    """
    if isinstance(value, list | tuple):
        return any(isinstance(item, Tensor) or _may_index_tokens(item) for item in value)
    return isinstance(value, dict)


def _get_cond_state(cond: Cond, sigma: float) -> Hashable:
    """Return None if `cond` is inactive at `sigma`, or else which of its ControlNets and hook keyframes are active."""
    if not is_in_sigma_range(sigma, cond.get("timestep_start", math.inf), cond.get("timestep_end", 0)):
        return None
    hooks = cond["hooks"].hooks if cond.get("hooks") else ()
    return (
        tuple(is_controlnet_active(control, sigma) for control in iter_controlnets(cond.get("control"))),
        tuple(is_in_sigma_range(sigma, frame.start_t, 0) for hook in hooks for frame in hook.hook_keyframe.keyframes),
    )


def _check_model_inputs(
    family: ModelFamily, inputs: Sequence[tuple[str, Any]], image_names: set[str], latents: SamplerLatents,
    is_paper_form: bool,
) -> Iterator[str]:  # fmt: skip
    """Yield the reasons why the model's named `inputs` or the noise mask rule out low resolution."""
    for name in sorted(image_names - family.condition_mappers.keys()):
        yield f"the model's input {name} cannot be downscaled"
    for name in sorted({name for name, value in inputs if _may_index_tokens(value)} - family.condition_mappers.keys()):
        yield f"the model's input {name} is made for the full-size latent"
    if is_paper_form and image_names - {"c_concat"}:
        yield "the paper's form cannot position references"
    adds_noise = type(family.model.model).scale_latent_inpaint is comfy.model_base.BaseModel.scale_latent_inpaint
    if latents.mask is not None and not adds_noise and DENOISE_MASK_KEY not in image_names:
        yield "this model leaves the masked area without noise"


def _check_other_nodes(model_options: dict[str, Any], conds: Sequence[Cond], image_names: set[str]) -> Iterator[str]:
    """Yield the reasons why the ControlNets in `conds` or the patches in `model_options` rule out low resolution."""
    controls = [cond["control"] for cond in conds if cond.get("control")]
    if not all(map(can_downscale_controlnet, controls)):
        yield "this kind of ControlNet cannot be downscaled"
    if controls and "model_function_wrapper" in model_options:
        yield "another node, such as tiled diffusion, may crop the ControlNet"
    if controls and "multigpu_clones" in model_options:
        yield "ControlNets are downscaled on one GPU only"
    if REFERENCES_KEY in image_names and model_options["transformer_options"].get("patches"):
        yield "a model patch may keep the references from one step to the next"
