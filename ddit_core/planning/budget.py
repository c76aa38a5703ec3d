"""Computes a run's budget, divides it among the stages, and places each stage's evaluations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..ops.shapes import UPSCALE_FACTOR
from .config import ScheduleConfig
from .sigmas import SigmaSchedule
from .types import SamplerKind, SamplingContext, Stage

# All were tuned on mini-FLUX at CFG 3.
MIN_PARTIAL_BUDGET = 4  # for a part of the denoising: fewer evaluations cannot follow a curved trajectory
STOCHASTIC_EXTRA_STEPS = 3  # a stochastic sampler gets no forecasts
SHORT_RUN_SLOPE = 0.31  # evaluations per step; see BudgetPolicy.short_run_base
PROGRESS_OFFSET = 0.03  # keeps the first gaps between evaluations above 0
UPSCALE_GAP = 0.15  # from the last evaluation to an upscale, in gaps: no later evaluation corrects that forecast
SPARSE_DENSITY = 0.7  # evaluations per step, under which a few-step run must evaluate its last two steps


def compute_budget(config: ScheduleConfig, context: SamplingContext, is_late_switch: bool = False) -> float:
    """Return this run's part of `config.budget`, in full-resolution evaluations."""
    policy, is_stochastic = config.budget, context.sampler.kind is SamplerKind.STOCHASTIC
    total = (is_late_switch and policy.late_switch_evaluations) or policy.evaluations
    if is_late_switch and policy.short_run_base and not is_stochastic:
        return min(total, policy.short_run_base + SHORT_RUN_SLOPE * context.schedule.step_count)
    total += STOCHASTIC_EXTRA_STEPS * is_stochastic
    budget = max(total * min(1, round(context.schedule.denoise_fraction, 3)), min(total, MIN_PARTIAL_BUDGET), 1)
    if is_stochastic or policy.max_baseline_fraction == 1:
        return budget
    return min(budget, int(policy.max_baseline_fraction * context.baseline_cost))


def allocate_evaluations(context: SamplingContext, stages: Sequence[Stage], budget: float) -> tuple[Stage, ...]:
    """Return `stages` with at least one evaluation each. The rest of `budget` goes where it removes the most error.

    A linear forecast with n evaluations over a progress of L has an error of about L ** 3 / n ** 2.
    """
    if any(stage.evaluation_count for stage in stages):
        return tuple(stages)
    get_progress = context.schedule.get_spacing_progress
    counts, costs = [1] * len(stages), [context.profile.costs[stage.patch_scale] for stage in stages]
    errors = [(get_progress(stage.indices.stop) - get_progress(stage.indices.start)) ** 3 for stage in stages]
    budget -= sum(costs)

    def can_add_evaluation(index: int) -> bool:
        return costs[index] <= budget + 1e-9 and counts[index] < len(stages[index].indices)

    while options := list(filter(can_add_evaluation, range(len(stages)))):
        best = max(options, key=lambda i: errors[i] * (counts[i] ** -2 - (counts[i] + 1) ** -2) / costs[i])
        counts[best] += 1
        budget -= costs[best]
    return tuple(replace(stage, evaluation_count=count) for stage, count in zip(stages, counts, strict=True))


def get_spacing_position(schedule: SigmaSchedule, index: int, root: float) -> float:
    """Return the coordinate of step `index` in which evaluations are evenly spaced: a `root` of its progress."""
    return (schedule.get_spacing_progress(index) + PROGRESS_OFFSET) ** (1 / root)


def place_evaluations(
    config: ScheduleConfig, context: SamplingContext, stage: Stage, is_late_switch: bool
) -> Iterator[int]:
    """Yield the indices of the `stage.evaluation_count` steps to evaluate, starting with the stage's first.

    The gaps widen, since an early error has more steps in which to grow. The last gap is short again, since no
    evaluation corrects it.
    """
    schedule, indices, count = context.schedule, stage.indices, stage.evaluation_count
    precedes_upscale = is_late_switch and stage.patch_scale == UPSCALE_FACTOR
    get_position = partial(get_spacing_position, schedule, root=config.front_load + precedes_upscale)
    # A stochastic sampler leaves grain after one long step to a low sigma, so its last evaluation comes sooner.
    last_gap = config.last_gap * (2 if context.sampler.kind is SamplerKind.STOCHASTIC else 1)
    index, end, final_indices = indices.start, indices.stop, []
    if end < schedule.step_count:
        last_gap = UPSCALE_GAP if precedes_upscale else 1
    elif not schedule.ends_at_zero:  # the last step's prediction is the sampler's denoised_output
        end, last_gap = end - 1, 0
    elif schedule.may_be_distilled and 3 < count < SPARSE_DENSITY * len(indices):
        indices, count, end, last_gap, final_indices = indices[:-1], count - 1, end - 2, 0, [end - 1]
    yield index
    for remaining in range(count - 1, 0, -1):
        target = get_position(index) + (get_position(end) - get_position(index)) / (remaining + last_gap)
        later_indices = range(index + 1, indices.stop - remaining + 1)
        index = min((abs(get_position(later) - target), later) for later in later_indices)[1]
        yield index
    yield from final_indices
