"""Creates a run's plan: at full resolution first, then with each further feature that no constraint disables."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..ops.flow import compute_velocity_sigmas, shift_sigma
from ..ops.shapes import BASE_PATCH_SCALE
from .budget import allocate_evaluations, compute_budget, place_evaluations
from .config import ConditionLevel, ScheduleConfig
from .constraints import Candidate, find_constraint
from .sigmas import SigmaSchedule
from .stages import select_early_switch_stages, select_late_switch_stages
from .types import DCT_UPSCALER, MIN_SPEEDUP, Constraint, Feature, Plan, SamplingContext, SkipMode, Stage, Step

MAX_EARLY_DOWNSCALE_FRACTION = 0.125  # of the budget: before an early switch, exact conditions gain little
CHANGE_REASON = "a prompt or an effect starts or ends"
NO_SPEEDUP = Constraint(Feature.ALL, f"the gain would be under {MIN_SPEEDUP - 1:.0%}")
NO_STEP_TO_SKIP = Constraint(Feature.SKIPPING, "the budget, and prompts or effects that change, take every step")


def create_plan(config: ScheduleConfig, context: SamplingContext) -> Plan:
    """Return the plan for `config` in `context`. An automatic plan is the baseline or gains at least MIN_SPEEDUP."""
    if constraint := find_constraint(Feature.ALL, Candidate(config, context)):
        return _create_baseline_plan(context, constraint)
    plan = _create_candidate(config, context, Feature.SKIPPING, Plan()).plan
    for feature in (Feature.LOW_RESOLUTION, Feature.LATE_SWITCH):
        candidate = _create_candidate(config, context, feature, plan)
        if (constraint := find_constraint(feature, candidate)) is None:
            plan = _add_constraint(candidate.plan, find_constraint(Feature.MAX_PATCH_SCALE, candidate))
        elif feature is Feature.LOW_RESOLUTION or plan.uses_low_resolution:
            plan = _add_constraint(plan, constraint)
    if not config.is_automatic or plan.is_baseline or plan.compute_speedup(context) >= MIN_SPEEDUP:
        return plan
    if plan.upscale_index is not None or plan.downscale_cost is not None:
        return create_plan(config, context.with_upscalers(None, None))
    return _create_baseline_plan(context, NO_SPEEDUP, *plan.constraints)


def _create_candidate(config: ScheduleConfig, context: SamplingContext, feature: Feature, fallback: Plan) -> Candidate:
    """Return the candidate that adds `feature` to `fallback`: a budget, then stages, then evaluations, then steps."""
    is_late_switch = feature is Feature.LATE_SWITCH
    skip_constraint = find_constraint(Feature.SKIPPING, Candidate(config, context))
    # An automatic late switch allocates its own evaluations, also in a run of few steps.
    has_budget = not skip_constraint or (is_late_switch and config.is_automatic and config.budget.evaluations)
    budget = compute_budget(config, context, is_late_switch) if has_budget else math.inf

    upscaler, downscale_cost = DCT_UPSCALER, None
    stages: tuple[Stage, ...] = (Stage(BASE_PATCH_SCALE, range(context.schedule.step_count), "no large patches"),)
    if is_late_switch:
        stages = select_late_switch_stages(config, context, budget)
        upscaler, downscale_cost = context.upscaler, context.downscale_cost
    elif feature is Feature.LOW_RESOLUTION:
        config = _clamp_min_sigmas(config, context)
        stages = select_early_switch_stages(config, context, budget)
        downscale_cost = _select_early_downscale_cost(context, stages, budget)

    stages = allocate_evaluations(context, stages, budget - upscaler.cost - (downscale_cost or 0))
    indices = {index for stage in stages for index in place_evaluations(config, context, stage, is_late_switch)}
    steps = _build_steps(context, stages, indices | context.change_indices, is_late_switch)
    has_shifted_sigmas = is_late_switch and context.schedule.may_be_distilled
    plan = Plan(steps, context.sampler.kind.value, upscaler, downscale_cost, has_shifted_sigmas)
    if not is_late_switch and max(budget, len(plan.evaluation_indices)) >= context.baseline_cost:
        plan = _add_constraint(replace(plan, skip_mode=SkipMode.NONE), skip_constraint or NO_STEP_TO_SKIP)
    return Candidate(config, context, budget, stages, plan, fallback)


def _clamp_min_sigmas(config: ScheduleConfig, context: SamplingContext) -> ScheduleConfig:
    min_sigmas = {scale: max(sigma, context.min_sigmas.get(scale, 1)) for scale, sigma in config.min_sigmas.items()}
    return replace(config, min_sigmas=min_sigmas) if config.clamp_min_sigmas else config


def _select_early_downscale_cost(context: SamplingContext, stages: Sequence[Stage], budget: float) -> float | None:
    """Return the cost of downscaling the image conditions through the VAE, or None if the DCT should do it."""
    cost, profile = context.downscale_cost, context.profile
    if cost is None or context.image_conditions.level is ConditionLevel.NONE or profile.padded:
        return None
    saving = sum(len(stage.indices) * (1 - profile.costs[stage.patch_scale]) for stage in stages)
    budget = budget if math.isfinite(budget) else context.schedule.step_count
    return cost if cost < min(saving / 2, MAX_EARLY_DOWNSCALE_FRACTION * budget) else None


def _build_steps(
    context: SamplingContext, stages: Sequence[Stage], evaluation_indices: set[int], is_late_switch: bool
) -> tuple[Step, ...]:
    """Return the steps of `stages`. Before a late switch, a distilled model gets the user's sigmas at its input."""
    step_stages, sigmas = [stage for stage in stages for _ in stage.indices], context.schedule.sigmas
    if is_late_switch and context.schedule.may_be_distilled:
        ratios = [context.profile.get_side_ratio(context.layout.shape, stage.patch_scale) for stage in step_stages]
        sigmas = list(map(shift_sigma, sigmas, [*ratios, 1]))
    is_valid = SigmaSchedule(sigmas, context.schedule.shift).is_valid  # shifted sigmas can repeat if patches grow
    velocity_sigmas = compute_velocity_sigmas(sigmas, context.sampler.order) if is_valid else sigmas
    return tuple(
        Step(
            index, sigmas[index], sigmas[index + 1], velocity_sigmas[index], stage.patch_scale,
            evaluate=index in evaluation_indices,
            upscale=is_late_switch and index == stages[-1].indices.start,
            reset_history=index in context.change_indices,
            reason=CHANGE_REASON if index in context.change_indices else stage.reason,
        )
        for index, stage in enumerate(step_stages)
    )  # fmt: skip


def _create_baseline_plan(context: SamplingContext, *constraints: Constraint) -> Plan:
    stage = Stage(BASE_PATCH_SCALE, range(context.schedule.step_count), constraints[0].reason)
    return Plan(_build_steps(context, [stage], set(stage.indices), False), constraints=constraints)


def _add_constraint(plan: Plan, constraint: Constraint | None) -> Plan:
    """Return `plan` with `constraint` in the order of Feature, if that has a reason to report."""
    constraints = (*plan.constraints, constraint) if constraint and constraint.reason else plan.constraints
    return replace(plan, constraints=tuple(sorted(constraints, key=lambda item: list(Feature).index(item.feature))))
