"""Removes evaluations from a plan while the measured forecast error is low."""

from collections import deque
from dataclasses import replace

from .budget import get_spacing_position
from .config import ScheduleConfig
from .sigmas import SigmaSchedule
from .types import Plan, SkipMode

# All were tuned on mini-FLUX.
TOLERANCE_TIMES_BUDGET = 4.4  # the relative forecast error that is accepted, times the budget
ERROR_WINDOW = 3  # the largest of this many recent error rates counts
MAX_SAVED_FRACTION = 0.3  # of the budget
PROTECTED_FINAL_EVALUATIONS = 2  # they determine the sharpness


class ErrorController:
    """Models a forecast's error as a rate times its gap, in the coordinate that spaces evaluations evenly."""

    def __init__(self, config: ScheduleConfig, schedule: SigmaSchedule) -> None:
        self.config, self.schedule = config, schedule
        self.error_rates: deque[float] = deque(maxlen=ERROR_WINDOW)
        self.saved_count = 0

    @property
    def is_enabled(self) -> bool:
        """A distilled model needs every planned evaluation."""
        is_adaptive = self.config.mode == "guarded" and not self.config.pinned
        return is_adaptive and self.config.budget.evaluations > 0 and not self.schedule.may_be_distilled

    def _compute_gap(self, start_index: int, end_index: int) -> float:
        start, end = (get_spacing_position(self.schedule, i, self.config.front_load) for i in (start_index, end_index))
        return end - start

    def update_plan(self, plan: Plan, previous_index: int, index: int, relative_error: float) -> Plan:
        """Return `plan` without its next evaluation if the predicted error over the longer gap is within tolerance.

        `relative_error` is that of the forecast from `previous_index` to `index`. No evaluation is added or moved, so
        the items of a batch still share their model calls.
        """
        self.error_rates.append(relative_error / self._compute_gap(previous_index, index))
        budget, later = self.config.budget.evaluations, [i for i in plan.evaluation_indices if i > index]
        if len(later) <= PROTECTED_FINAL_EVALUATIONS or self.saved_count >= int(MAX_SAVED_FRACTION * budget):
            return plan
        if plan.skip_mode is SkipMode.NONE or any(plan.steps[i].reset_history for i in later[:2]):
            return plan
        if not max(self.error_rates) * self._compute_gap(index, later[1]) < TOLERANCE_TIMES_BUDGET / budget:
            return plan
        self.saved_count += 1
        steps = tuple(replace(step, evaluate=False) if step.index == later[0] else step for step in plan.steps)
        return replace(plan, steps=steps)
