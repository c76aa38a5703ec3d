"""The sampling loop, and the state that it shares with the samplers that run their own loop."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange

from ..ops.forecaster import VelocityForecaster
from ..ops.patch_signal import SignalMonitor
from ..ops.shapes import BASE_PATCH_SCALE
from ..planning.config import ScheduleConfig
from ..planning.controller import ErrorController
from ..planning.planner import create_plan
from ..planning.types import Constraint, Feature, Plan, SamplerKind, SamplingContext, SkipMode, Step
from .paper import PaperScheduler
from .recorder import Evaluation, Recorder

type ModelCall = Callable[[], list[Tensor]]  # returns the guided prediction, then any that a CFG++ sampler reads
type Denoiser = Callable[[ModelCall, int], Evaluation]  # makes the call at a patch scale
type Upscaler = Callable[[Tensor, list[int]], Tensor]  # a prediction and batch indices to the upscale's residual


def sample_ddit(
    model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], callback: Any = None, disable: Any = None,
    *, state: "SamplingState",
) -> Tensor:  # fmt: skip
    """Euler steps on velocities that are evaluated or forecast as planned. It replaces a deterministic sampler."""
    options = extra_args["model_options"]["transformer_options"]
    sample_sigmas, sigma, denoised = options["sample_sigmas"], state.plan.steps[0].sigma, x

    def call_model() -> list[Tensor]:
        # Some nodes look their step up in this list.
        shifted_sigmas = state.plan.has_shifted_sigmas and [*(step.sigma for step in state.plan.steps), 0]
        options["sample_sigmas"] = sigmas.new_tensor(shifted_sigmas) if shifted_sigmas else sample_sigmas
        return [model(x, x.new_full([len(x)], sigma), **extra_args)]

    for index in trange(len(sigmas) - 1, disable=disable):
        x = state.upscale_scheduled_items(x, index, sigma)
        pending = denoised if 0 < index < (state.plan.upscale_index or 0) else None
        (denoised,), correction = state.predict_denoised(call_model, x, index, sigma)
        if pending is not None and state.plan.upscale_index is None:  # the call failed at low resolution
            x = state.upscale_latent(x, sigma, pending)
            (denoised,), correction = state.predict_denoised(call_model, x, index, sigma)
        if callback is not None:
            callback({"x": x, "i": index, "sigma": sigma, "sigma_hat": sigma, "denoised": denoised})
        sigma_next = state.plan.steps[index].sigma_next
        x = (x if correction is None else x + correction) + (sigma_next - sigma) * state.predict_velocity(index)
        sigma = sigma_next
    return x


@dataclass
class BatchItemState:
    """The state of one batch item, which never depends on the others."""

    plan: Plan
    forecaster: VelocityForecaster
    controller: ErrorController
    monitor: SignalMonitor
    paper_scheduler: PaperScheduler | None
    last_index: int = -1  # of the last evaluation
    last_patch_scale: int = BASE_PATCH_SCALE

    def observe_latent(self, x: Tensor, index: int, context: SamplingContext) -> None:
        if self.paper_scheduler:
            self.plan = self.paper_scheduler.update_plan(self.plan, context, x, index, self.last_patch_scale)

    def select_step(self, index: int, context: SamplingContext) -> Step:
        """Return step `index`. It is evaluated if a planned evaluation is due, also one that the sampler passed."""
        plan, step = self.plan, self.plan.steps[index]
        if self.paper_scheduler and plan.upscale_index is None:
            return self.paper_scheduler.select_step(step, context)
        is_due = bisect_right(plan.evaluation_indices, index) > bisect_right(plan.evaluation_indices, self.last_index)
        if is_due or not self.forecaster.history or plan.skip_mode not in (SkipMode.SOLVER, SkipMode.PREDICT_NOISE):
            return replace(step, evaluate=True)
        return replace(step, evaluate=False, reason=f"forecast from step {self.last_index + 1}")

    def update_forecaster(self, index: int, sigma: float, patch_scale: int, velocity: Tensor) -> Tensor | None:
        """Add the evaluated `velocity`, and return the move of x that corrects the forecasts since the last one."""
        forecaster, correction = self.forecaster, None
        steps, is_refinement = self.plan.steps[self.last_index + 1 : index + 1], patch_scale < self.last_patch_scale
        if patch_scale > self.last_patch_scale or any(step.reset_history for step in steps):
            forecaster.history.clear()
        error = forecaster.predict_velocity(sigma)[0].sub_(velocity[0]) if forecaster.history and steps else None
        is_comparable = len(forecaster.history) > 1 and patch_scale == self.last_patch_scale == BASE_PATCH_SCALE
        if error is not None and is_comparable and self.controller.is_enabled:
            relative_error = forecaster.compute_relative_error(error, velocity[0])
            self.plan = self.controller.update_plan(self.plan, self.last_index, index, relative_error)
        else:
            self.controller.error_rates.clear()
        if error is not None and len(steps) > 1:
            # The error grew linearly from 0 over the gap. After a switch it was constant, which doubles its integral.
            start_sigma = self.plan.steps[self.last_index].sigma
            integral = sum((step.sigma - step.sigma_next) * (start_sigma - step.velocity_sigma) for step in steps[:-1])
            correction = error.mul_(integral / (start_sigma - steps[-1].sigma) * (1 + is_refinement))
            velocity.add_(correction, alpha=1 / sigma)  # the denoised prediction stays as x moves
        if is_refinement:
            forecaster.history.clear()
        forecaster.add_velocity(sigma, velocity)
        self._set_final_slope_weight(index, patch_scale)
        return correction

    def _set_final_slope_weight(self, index: int, patch_scale: int) -> None:
        """Use the full slope where no later evaluation corrects it. A distilled model's last prediction is held."""
        indices, upscale_index = self.plan.evaluation_indices, self.plan.upscale_index
        next_index = next(iter(indices[bisect_right(indices, index) :]), None)
        if next_index is None or next_index == upscale_index:
            self.forecaster.slope_weight = float(not self.plan.has_shifted_sigmas or patch_scale == BASE_PATCH_SCALE)


class SamplingState:
    """The state of one sampling run. `masks` has each batch item's noise mask, or None."""

    def __init__(
        self, config: ScheduleConfig, context: SamplingContext, plan: Plan, masks: Sequence[Tensor | None],
        denoiser: Denoiser, upscaler: Upscaler, recorder: Recorder,
    ) -> None:  # fmt: skip
        self.config, self.context = config, context
        self.uses_solver = plan.skip_mode is SkipMode.SOLVER  # replanning does not replace the running sampler
        self.denoiser, self.upscaler, self.recorder = denoiser, upscaler, recorder
        create_monitor = partial(SignalMonitor, context.profile.patch_size, context.profile.pack_size, config.quantile)
        self.items = [
            BatchItemState(
                plan, VelocityForecaster(context.layout.stream_lengths), ErrorController(config, context.schedule),
                monitor, PaperScheduler(config, monitor) if config.mode == "paper" else None,
            )
            for monitor in map(create_monitor, masks)
        ]  # fmt: skip

    @property
    def plan(self) -> Plan:
        """The first item's. The others' differ only in their evaluations, and in the paper scheduler's switch."""
        return self.items[0].plan

    def replan_with_constraint(self, constraint: Constraint, max_patch_scale: int | None = None) -> None:
        """Rebuild the plan after a model call reports `constraint`. Scales above `max_patch_scale` are removed."""
        context, previous = self.context, self.plan
        min_sigmas = {
            scale: sigma for scale, sigma in context.min_sigmas.items() if scale <= (max_patch_scale or scale)
        }
        self.context = replace(context, min_sigmas=min_sigmas, constraints=(*context.constraints, constraint))
        plan = create_plan(self.config, self.context)
        if context.sampler.kind is SamplerKind.STOCHASTIC:  # the sampler already has its sigmas
            steps = tuple(replace(step, evaluate=previous.steps[step.index].evaluate) for step in plan.steps)
            plan = replace(plan, steps=steps, skip_mode=previous.skip_mode)
        self.recorder.record_replan(plan)
        for item in self.items:
            item.plan = plan

    def predict_denoised(
        self, call_model: ModelCall, x: Tensor, index: int, sigma: float
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the predictions for `x`, evaluated or forecast per batch item, and the correction to add to x."""
        pairs = list(zip(self.items, x.split(1), strict=True))
        for item, item_x in pairs:
            item.observe_latent(item_x, index, self.context)
        steps = [item.select_step(index, self.context) for item in self.items]
        patch_scales = sorted({step.patch_scale for step in steps if step.evaluate})
        evaluations = {scale: self.denoiser(call_model, scale) for scale in patch_scales}
        for evaluation in evaluations.values():
            if evaluation.constraint:
                self.replan_with_constraint(evaluation.constraint, evaluation.patch_scale)
        predictions, corrections = [], {}
        for batch_index, ((item, item_x), step) in enumerate(zip(pairs, steps, strict=True)):
            if not step.evaluate:
                predictions.append(list(item.forecaster.predict_denoised(item_x, sigma).to(x.dtype)))
                continue
            evaluation = evaluations[step.patch_scale]
            predictions.append([prediction[batch_index : batch_index + 1] for prediction in evaluation.predictions])
            if sigma > 0 and self._can_forecast:
                velocity = torch.stack(predictions[-1]).float().sub_(item_x).div_(-sigma)
                if (correction := item.update_forecaster(index, sigma, evaluation.patch_scale, velocity)) is not None:
                    corrections[batch_index] = correction
            item.last_index, item.last_patch_scale = index, evaluation.patch_scale
        self.recorder.record_call(sigma, steps, list(evaluations.values()), self.items[0])
        rows = (corrections[i] if i in corrections else torch.zeros_like(x[:1]) for i in range(len(x)))
        return list(map(_concat_items, zip(*predictions, strict=True))), _concat_items([*rows]) if corrections else None

    @property
    def _can_forecast(self) -> bool:
        """Whether consecutive evaluations lie on one smooth trajectory."""
        is_stochastic = self.context.sampler.kind is SamplerKind.STOCHASTIC
        evaluates_every_call = self.config.mode == "paper" and not self.uses_solver
        is_blocked = any(constraint.feature is Feature.SKIPPING for constraint in self.context.constraints)
        return not (is_stochastic or is_blocked or evaluates_every_call)

    def predict_velocity(self, index: int) -> Tensor:
        """Return the velocity for step `index`. After an evaluation it has the full slope, as in the user's sampler."""
        return _concat_items([
            item.forecaster.predict_velocity(item.plan.steps[index].velocity_sigma, index == item.last_index)[0]
            for item in self.items
        ])  # fmt: skip

    def upscale_scheduled_items(self, x: Tensor, index: int, sigma: float) -> Tensor:
        """Return `x` with those batch items upscaled whose plan switches at step `index`."""
        pairs = list(zip(self.items, x.split(1), strict=True))
        for item, item_x in pairs:
            item.observe_latent(item_x, index, self.context)
        if not (batch_indices := [i for i, item in enumerate(self.items) if item.plan.steps[index].upscale]):
            return x
        denoised = _concat_items([item.forecaster.predict_denoised(item_x, sigma)[0] for item, item_x in pairs])
        return self.upscale_latent(x, sigma, denoised, batch_indices)

    def upscale_latent(self, x: Tensor, sigma: float, denoised: Tensor, batch_indices: Sequence[int] = ()) -> Tensor:
        """Return `x` with its noise unchanged and its `denoised` part upscaled, for `batch_indices` or all items."""
        batch_indices = list(batch_indices or range(len(x)))
        self.recorder.record_upscale(self.context.upscaler, len(batch_indices) / len(x))
        for batch_index in batch_indices:
            self.items[batch_index].forecaster.history.clear()
        return x.add(self.upscaler(denoised, batch_indices), alpha=1 - sigma)


def _concat_items(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
