"""The DDiT paper's scheduler, for one batch item. It has no minimum sigmas or forecasts, and any order of scales."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from ..ops.patch_signal import SignalMonitor
from ..ops.shapes import BASE_PATCH_SCALE, UPSCALE_FACTOR, format_patch_scale
from ..planning.config import PAPER_THRESHOLD, ScheduleConfig
from ..planning.types import Plan, SamplingContext, Step
from .trace import ThresholdCrossing


class PaperScheduler:
    def __init__(self, config: ScheduleConfig, monitor: SignalMonitor) -> None:
        self.order, self.threshold, self.monitor = config.order, config.threshold or PAPER_THRESHOLD, monitor
        self.latents: deque[Tensor] = deque(maxlen=config.order + 1)
        self.last_index = -1
        self.start_index = 0  # the first step on which the threshold applies
        self.crossing: ThresholdCrossing | None = None  # the first

    def update_plan(self, plan: Plan, context: SamplingContext, x: Tensor, index: int, last_patch_scale: int) -> Plan:
        """Measure the signal at `x`, once per step. Return `plan`, with its upscale moved to `index` on a crossing."""
        if index <= self.last_index:
            return plan
        self.last_index = index
        self.latents.append(x.clone())
        is_ready = len(self.latents) > self.order
        difference = torch.stack(list(self.latents)).float().diff(self.order, dim=0)[0] if is_ready else None
        self.monitor.measure_signal(difference, last_patch_scale)
        if index == 0 and plan.upscale_index is not None:  # an upscale is final, so it waits for the minimum sigma
            self.start_index = context.schedule.count_steps_above(context.min_sigmas[UPSCALE_FACTOR])
        scale, signal = plan.steps[index].patch_scale, self.monitor.signal
        if index < self.start_index or scale == BASE_PATCH_SCALE or not signal or signal[scale] < self.threshold:
            return plan
        self.crossing = self.crossing or ThresholdCrossing(index, scale, signal[scale])
        if plan.upscale_index is None:
            return plan
        changes: dict = {"patch_scale": BASE_PATCH_SCALE, "reason": "the 2p signal passed the threshold"}
        later_steps = (replace(step, upscale=step.index == index, **changes) for step in plan.steps[index:])
        return replace(plan, steps=(*plan.steps[:index], *later_steps))

    def select_step(self, step: Step, context: SamplingContext) -> Step:
        """Return `step` with the largest patch scale whose signal is under the threshold, if that is smaller."""
        scale, reason = self._select_patch_scale(context)
        return replace(step, patch_scale=scale, reason=reason) if scale < step.patch_scale else step

    def _select_patch_scale(self, context: SamplingContext) -> tuple[int, str]:
        scales, signal = sorted(context.min_sigmas, reverse=True), self.monitor.signal
        if signal is None and context.schedule.starts_from_noise:
            return max(scales, default=BASE_PATCH_SCALE), "the first steps use the largest size"
        if signal is None:
            return BASE_PATCH_SCALE, "the run starts below sigma 1, with no signal yet"
        for scale in scales:
            if signal[scale] < self.threshold:
                return scale, f"the {format_patch_scale(scale)} signal is under the threshold"
        return BASE_PATCH_SCALE, "every signal is over the threshold"
