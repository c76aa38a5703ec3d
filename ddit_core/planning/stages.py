"""Selects each step's patch scale.

An early switch ends low resolution at the model's minimum sigmas, where the DCT upscales well enough. A late switch
ends it further down, and needs the VAE or a latent upscaler.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from ..ops.flow import shift_sigma
from ..ops.shapes import BASE_PATCH_SCALE, LARGE_PATCH_SCALES, UPSCALE_FACTOR, format_patch_scale
from .config import ScheduleConfig
from .sigmas import MAX_SPACING_SHIFT, compute_progress
from .types import SamplingContext, Stage

# All were tuned on mini-FLUX, and those for references on mini-edit. docs/method.md gives the reasons.
FULL_RANGE_MAX_BUDGET = 7  # up to this budget, an early switch lies at the minimum sigma itself
MIN_STAGE_PROGRESS = 0.12  # beside skipped steps, a shorter 4p stage saves less than its switch costs
LOW_RESOLUTION_EVALUATIONS, MAX_LOW_RESOLUTION_DENSITY = 6, 0.5  # reserved first: a count, and evaluations per step
MIN_RESERVED_FRACTION = 2 / 3  # of those evaluations, after the cost of downscaling the condition images
REFERENCE_BUDGET_SAVING = 0.12  # a reference determines much of the image
REFINEMENT_SCALE, REFINEMENT_EXPONENT = 0.14, 0.8  # n evaluations refine the last scale * n ** exponent of progress
REFERENCE_REFINEMENT_GAIN = 0.35  # an earlier switch leaves less color drift from the reference
MAX_REFINEMENT_EVALUATIONS = 7  # more do not move the switch


def build_stages(patch_scales: Sequence[int], reasons: Mapping[int, str]) -> tuple[Stage, ...]:
    """Return the runs of equal values in `patch_scales`, which has one per step. `reasons` is by patch scale."""
    stages, start = [], 0
    for scale, steps in groupby(patch_scales):
        stages.append(Stage(scale, range(start, start := start + len(list(steps))), reasons[scale]))
    return tuple(stages)


def get_min_short_side(config: ScheduleConfig, context: SamplingContext) -> float:
    """Return the minimum shorter side at low resolution, in px. Only video has one."""
    return config.limits.min_video_side_factor * context.profile.min_video_side * (context.layout.frame_count > 1)


def get_early_switch_sigmas(config: ScheduleConfig, context: SamplingContext) -> dict[int, float]:
    """Return the sigma at which each patch scale ends, for the scales that the latent is large enough for."""
    budget, shift = config.budget.evaluations, context.schedule.shift
    # The last low-resolution steps change the composition most, and a larger budget can do without them.
    fraction = min(1, (FULL_RANGE_MAX_BUDGET / budget) ** 1.5) if budget else 1
    return {
        scale: config.min_sigmas.get(scale, shift_sigma(1 - fraction * compute_progress(min_sigma, shift), shift))
        for scale, min_sigma in context.min_sigmas.items()
        if context.profile.is_large_enough(context.layout.shape, scale, get_min_short_side(config, context))
    }


def get_manual_patch_scales(config: ScheduleConfig, context: SamplingContext) -> list[int]:
    """Return the patch scale that `config.manual` requests for each step. Its stages span sigma 1 to 0."""
    schedule, ends = context.schedule, list(accumulate(step_count for step_count, _ in config.manual))
    is_complete = schedule.starts_from_noise and schedule.ends_at_zero
    start, fraction = (0, 1) if is_complete else (schedule.get_progress(0), schedule.denoise_fraction)
    centers = (start + fraction * (index + 0.5) / schedule.step_count for index in range(schedule.step_count))
    return [config.manual[bisect_right(ends, center * ends[-1], hi=len(ends) - 1)][1] for center in centers]


def select_early_switch_stages(config: ScheduleConfig, context: SamplingContext, budget: float) -> tuple[Stage, ...]:
    """Return the stages that `config.mode` gives without an upscaler. `budget` is infinite if no step is skipped."""
    schedule, available_scales = context.schedule, (*context.min_sigmas, BASE_PATCH_SCALE)
    if config.mode == "paper":  # an upper bound, under which PaperScheduler chooses
        return (Stage(max(available_scales), range(schedule.step_count), "the largest size that fits"),)
    if config.mode == "manual":
        requested_scales = get_manual_patch_scales(config, context)
        scales = [max(scale for scale in available_scales if scale <= requested) for requested in requested_scales]
        return build_stages(scales, dict.fromkeys(scales, "manual schedule"))
    switch_sigmas, scales = get_early_switch_sigmas(config, context), [BASE_PATCH_SCALE] * schedule.step_count
    reasons = dict.fromkeys(available_scales, "the largest size that fits")
    for scale, switch_sigma in sorted(switch_sigmas.items()):
        step_count = min(schedule.count_steps_above(switch_sigma), schedule.step_count - 1)
        if scale not in config.min_sigmas:
            step_count = min(step_count, sum(s >= config.limits.min_early_switch_sigma for s in schedule.sigmas[1:]))
            is_brief = schedule.get_progress(step_count) - schedule.get_progress(0) < MIN_STAGE_PROGRESS
            if is_brief and math.isfinite(budget) and scale > min(switch_sigmas):
                reasons[scale // 2] = f"{format_patch_scale(scale)} would end too soon to save time"
                continue
        if schedule.may_be_distilled and config.is_automatic:  # only sigma 1 is the same at both resolutions
            step_count = min(step_count, schedule.sigmas[0] >= 1 and scale == min(LARGE_PATCH_SCALES))
        scales[:step_count] = [scale] * step_count
        reasons[scale // 2] = f"below the {format_patch_scale(scale)} floor of {switch_sigma:.3f}"
    return build_stages(scales, reasons)


def count_refinement_evaluations(config: ScheduleConfig, context: SamplingContext, budget: float) -> int:
    """Return the full-resolution evaluations that `budget` leaves after a late switch, or 0 if they are too few."""
    cost, upscale_cost = context.profile.costs[UPSCALE_FACTOR], context.upscaler.cost
    reserved_count = min(LOW_RESOLUTION_EVALUATIONS, MAX_LOW_RESOLUTION_DENSITY * context.schedule.step_count)
    cost_with_conditions = (context.downscale_cost or 0) + cost * int(MIN_RESERVED_FRACTION * reserved_count)
    reserved_cost = upscale_cost + max(cost * reserved_count, cost_with_conditions)
    count = int(budget * (1 - REFERENCE_BUDGET_SAVING * _get_reference_weight(context)) - reserved_cost + 1e-9)
    return count if count >= max(config.limits.min_refinement_evaluations, 2 if budget >= 4 else 1) else 0


def _get_reference_weight(context: SamplingContext) -> float:
    return 0 if context.schedule.may_be_distilled else min(1, context.image_conditions.reference_ratio)


def select_late_switch_stages(config: ScheduleConfig, context: SamplingContext, budget: float) -> tuple[Stage, ...]:
    """Return the stages around `context.upscaler`. A switch that the user has set stays where it is."""
    schedule, reference_weight = context.schedule, _get_reference_weight(context)
    if config.mode == "paper":  # an upper bound: PaperScheduler switches sooner
        reasons = {UPSCALE_FACTOR: "the 2p signal is under the threshold", 1: "the last step is never large"}
        return build_stages([UPSCALE_FACTOR] * (schedule.step_count - 1) + [BASE_PATCH_SCALE], reasons)
    if not config.is_automatic or math.isinf(budget):
        return select_early_switch_stages(config, context, budget)
    refinement_count = count_refinement_evaluations(config, context, budget)
    progress = REFINEMENT_SCALE * min(refinement_count, MAX_REFINEMENT_EVALUATIONS) ** REFINEMENT_EXPONENT
    target_sigma = shift_sigma(progress * (1 + REFERENCE_REFINEMENT_GAIN * reference_weight), MAX_SPACING_SHIFT)
    indices = range(schedule.step_count - refinement_count + 1)
    allowed_indices = [index for index in indices if schedule.sigmas[index] >= config.limits.min_late_switch_sigma]
    switch_index = min(allowed_indices or [0], key=lambda index: abs(schedule.sigmas[index] - target_sigma))
    budget *= 1 - REFERENCE_BUDGET_SAVING * reference_weight
    budget -= context.upscaler.cost + (context.downscale_cost or 0) + refinement_count
    count = min(switch_index, int(budget / context.profile.costs[UPSCALE_FACTOR] + 1e-9))
    if not schedule.starts_from_noise:  # img2img runs only the end of the low-resolution stage
        fraction = 1 - schedule.get_progress(0) / max(schedule.get_progress(switch_index), 1e-9)
        count = min(count, round(LOW_RESOLUTION_EVALUATIONS * fraction))
    full_resolution = Stage(BASE_PATCH_SCALE, range(schedule.step_count), "the rest of the budget goes to detail", 1)
    if count < 2 or not refinement_count:
        return (full_resolution,)
    return (
        Stage(UPSCALE_FACTOR, range(switch_index), "the only size that is upscaled", count),
        replace(full_resolution, indices=range(switch_index, schedule.step_count), evaluation_count=refinement_count),
    )
