"""Writes a run's Trace. It observes the sampling, and never changes it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from ..ops.shapes import BASE_PATCH_SCALE
from ..planning.sigmas import compute_reference_step_size
from ..planning.types import Constraint, Feature, Plan, SamplingContext, SkipMode, Step, UpscalerInfo
from .trace import CACHED, FORECAST, OMITTED, StepRecord, Trace

if TYPE_CHECKING:
    from .loop import BatchItemState


@dataclass(frozen=True)
class Evaluation:
    """The result of one model call."""

    predictions: Sequence[Tensor]  # the guided prediction, then any that a CFG++ sampler reads
    patch_scale: int  # the largest that really ran
    constraint: Constraint | None = None  # why that is smaller than the requested one
    is_cached: bool = False  # a step cache returned it


class Recorder:
    """`on_step` is called whenever `trace` has gained a step."""

    def __init__(self, trace: Trace, context: SamplingContext, plan: Plan, on_step: Callable[[], None]) -> None:
        self.trace, self.context, self.on_step = trace, context, on_step
        self.call_count, self.last_time = 0, time.perf_counter()
        trace.vae_cost = self.pending_cost = plan.downscale_cost or 0.0  # it is added to the next step's cost

    def record_upscale(self, upscaler: UpscalerInfo, batch_fraction: float) -> None:
        self.trace.upscaler_name = upscaler.name
        self.trace.vae_cost += upscaler.cost * batch_fraction
        self.pending_cost += upscaler.cost * batch_fraction

    def record_replan(self, plan: Plan) -> None:
        """Replace the trace's notes with the constraints of the new `plan`."""
        has_started = any(step.patch_scale != BASE_PATCH_SCALE for step in self.trace.steps)
        features = {Feature.LOW_RESOLUTION: Feature.LATE_SWITCH} if has_started else {}
        constraints = (replace(item, feature=features.get(item.feature, item.feature)) for item in plan.constraints)
        self.trace.notes, self.trace.hint = list(map(str, constraints)), ""

    def record_call(
        self, sigma: float, steps: Sequence[Step], evaluations: Sequence[Evaluation], item: "BatchItemState"
    ) -> None:
        """Add one call from the sampler to its step. `steps` has each batch item's, and `item` is the first item."""
        trace, context = self.trace, self.context
        step = min(steps, key=lambda step: (not step.evaluate, step.patch_scale))
        if len({step.evaluate and step.patch_scale for step in steps}) > 1:
            trace.add_notes("the images of this batch needed different patch sizes, which costs time")
        if steps[0].evaluate and not item.paper_scheduler:
            get_step_size = partial(compute_reference_step_size, shift=context.schedule.shift)
            item.monitor.measure_signal(item.forecaster.compute_third_difference(get_step_size), item.last_patch_scale)
        patch_scale, reason = item.last_patch_scale, step.reason
        if evaluations:
            evaluations[0].predictions[0].flatten()[:1].tolist()  # synchronizes the device for the timing
            patch_scale, constraint = evaluations[0].patch_scale, evaluations[0].constraint
            reason = constraint.reason if constraint else reason
        self._record_omitted_steps(item.plan, step.index)
        if is_new_step := len(trace.steps) == step.index:
            trace.steps.append(StepRecord(step.index, sigma, patch_scale, reason, FORECAST, item.monitor.signal))
        record, now = trace.steps[-1], time.perf_counter()
        for evaluation in evaluations:
            if not evaluation.is_cached:
                token_count = context.profile.count_tokens(context.layout.shape, evaluation.patch_scale)
                record.skip_kind, record.cost = None, record.cost + context.profile.costs[evaluation.patch_scale]
                record.token_count += token_count * context.layout.frame_count
            elif is_new_step:
                record.skip_kind, record.reason = CACHED, "skipped by the cache node"
        record.cost, record.seconds = record.cost + self.pending_cost, record.seconds + now - self.last_time
        self.pending_cost, self.last_time, self.call_count = 0.0, now, self.call_count + 1
        if is_new_step:
            self.on_step()

    def _record_omitted_steps(self, plan: Plan, end_index: int) -> None:
        for step in plan.steps[len(self.trace.steps) : end_index]:
            reason = "the sampler takes it with the step before"
            self.trace.steps.append(StepRecord(step.index, step.sigma, step.patch_scale, reason, OMITTED))
            self.on_step()

    def finish_trace(self, item: "BatchItemState") -> None:
        """Add the totals of the run, and the decisions of its first batch `item`."""
        trace, plan, min_sigma = self.trace, item.plan, self.context.adapter_min_sigma
        trace.saved_count = item.controller.saved_count
        if paper := item.paper_scheduler:
            trace.threshold, trace.threshold_start_index = paper.threshold, paper.start_index
            trace.crossing = paper.crossing
        if not self.call_count:
            trace.add_notes("the sampler or guider calls the model in its own way")
        trace.baseline_cost = self.context.baseline_cost if plan.skip_mode is SkipMode.SOLVER else self.call_count
        if plan.skip_mode is SkipMode.SIGMA_SUBSET:
            self._record_omitted_steps(plan, len(plan.steps))
            trace.baseline_cost *= len(plan.steps) / len(plan.evaluation_indices)
        is_below_range = any(step.patch_scale != BASE_PATCH_SCALE and step.sigma < min_sigma for step in trace.steps)
        if is_below_range and not trace.upscaler_name:
            trace.add_notes(f"detail may suffer: large patches ran below the noise level {min_sigma:.2f}")
        if heatmaps := item.monitor.heatmaps:  # the smallest patch scale has resolved the most
            trace.heatmap = heatmaps[min(heatmaps)].cpu().numpy()
