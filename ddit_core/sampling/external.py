"""The PREDICT_NOISE wrapper for samplers that run their own loop."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ..ops.noise import NoiseDetector
from ..ops.shapes import BASE_PATCH_SCALE
from ..planning.types import Constraint, Feature, SamplerKind, SkipMode
from .loop import SamplingState

POST_CFG_KEY, PER_COND_KEYS = "sampler_post_cfg_function", ("uncond_denoised", "cond_denoised")


class PredictNoiseWrapper:
    """Returns an evaluation or a forecast for each model call. `noise` and `mask` are the sampler's inputs.

    Only the sampler can move its x, so corrections accumulate in `offset` and the model receives x + sigma * offset.
    The sampler gets unmodified predictions, under which the difference shrinks with sigma and vanishes at 0.
    """

    def __init__(self, state: SamplingState, model_options: dict[str, Any], noise: Tensor, mask: Tensor | None) -> None:
        self.state, self.latent_size = state, noise.shape
        self.model_hook_count = len(model_options.get(POST_CFG_KEY, ()))
        self.hook_inputs: dict[str, Any] = {}  # those of the last evaluation that are not tensors
        self.denoise_mask = None if mask is None else mask.expand_as(noise) > 0.999
        self.is_external = state.context.sampler.kind is SamplerKind.EXTERNAL
        may_forecast = self.is_external and not state.context.get_constraint(Feature.SKIPPING)
        self.detector = NoiseDetector(noise, self.denoise_mask) if may_forecast else None
        self.offset: Tensor | None = None
        self.index, self.reported_index = 0, -1  # the highest step so far, and the last in the sampler's callback

    def wrap_callback(self, callback: Callable[..., None] | None) -> Callable[..., None]:
        def report_step(index: int, *args: Any) -> None:
            self.reported_index = index
            if callback:
                callback(index, *args)

        return report_step

    def _find_step_index(self, sigma: float) -> int:
        """Return the step of a call at `sigma`. Some samplers misstate sigma, so their callback takes precedence."""
        schedule, plan = self.state.context.schedule, self.state.plan
        index = schedule.find_step_index(sigma)
        if self.is_external and (self.reported_index >= 0 or not self.state.recorder.call_count):
            index = min(self.reported_index + 1, schedule.step_count - 1)
        if plan.skip_mode is SkipMode.SIGMA_SUBSET:
            index = plan.evaluation_indices[bisect_right(plan.evaluation_indices, index) - 1]
        self.index = max(self.index, index)
        return self.index

    def __call__(
        self, executor: WrapperExecutor, x: Tensor, sigmas: Tensor, options: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        state = self.state
        if x.shape != self.latent_size:
            state.recorder.trace.add_notes("the sampler resizes the latent itself")
            return executor(x, sigmas, options, *args, **kwargs)
        if self.detector and self.detector.detect_noise(x):
            self.detector = self.offset = None
            reason = f"the {state.context.sampler.name} sampler may add fresh noise"
            state.replan_with_constraint(Constraint(Feature.SKIPPING, reason))
        index = self._find_step_index(sigma := float(sigmas.flatten()[0]))
        is_low_resolution = state.plan.steps[index].patch_scale != BASE_PATCH_SCALE
        if self.is_external and is_low_resolution and not state.context.schedule.is_near_step(sigma, index):
            reason = "the sampler changes the noise level that the model is told"
            state.replan_with_constraint(Constraint(Feature.LOW_RESOLUTION, reason))
        model_input = x if self.offset is None else x.add(self.offset, alpha=sigma)
        # A CFG++ sampler reads each cond's prediction through its own hook, so those predictions are forecast too.
        # The model's hooks are not replayed: some call the model, and some keep state.
        sampler_hooks = options.get(POST_CFG_KEY, [])[self.model_hook_count :] if self.detector else []
        captured: list[Tensor] = []

        def capture_inputs(inputs: dict[str, Any]) -> Tensor:
            captured[:] = [inputs[key] for key in PER_COND_KEYS]
            self.hook_inputs = {key: value for key, value in inputs.items() if not isinstance(value, Tensor)}
            return inputs["denoised"]

        def call_model() -> list[Tensor]:
            hooks = {POST_CFG_KEY: [*options[POST_CFG_KEY], capture_inputs]} if sampler_hooks else {}
            return [executor(model_input, sigmas, options | hooks if hooks else options, *args, **kwargs), *captured]

        (denoised, *per_cond), correction = state.predict_denoised(call_model, model_input, index, sigma)
        if correction is not None:
            correction = correction / sigma if self.denoise_mask is None else correction * self.denoise_mask / sigma
            self.offset = correction if self.offset is None else self.offset + correction
        if self.detector:
            self.detector.extend_basis([x, denoised, *per_cond])
        if per_cond and (not captured or len(x) > 1):  # a batch may mix evaluations and forecasts
            tensors = dict(zip(PER_COND_KEYS, per_cond, strict=True), denoised=denoised, input=x, sigma=sigmas)
            for hook in sampler_hooks:
                hook(self.hook_inputs | tensors)
        return denoised

    def apply_final_offset(self, latent: Tensor) -> Tensor:
        """Return the sampler's result `latent`, corrected. Above sigma 0, ComfyUI returns x / (1 - sigma)."""
        sigma = self.state.context.schedule.sigmas[-1]
        if self.offset is None or not sigma or latent.shape != self.latent_size:
            return latent
        return latent.add(self.offset, alpha=sigma / (1 - sigma))
