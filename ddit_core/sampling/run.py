"""Plans one call of the sampler, and executes the plan in the way that the sampler allows."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ..adapter.layers import Adapter
from ..models.base import ModelFamily, get_model_family
from ..planning.config import ScheduleConfig
from ..planning.planner import create_plan
from ..planning.types import DCT_UPSCALER, MIN_SPEEDUP, Plan, SamplingContext, SkipMode
from .conditioning import DownscaledConditioning
from .context import SamplerLatents, build_sampling_context
from .denoiser import MultiScaleDenoiser, get_adapter
from .external import PredictNoiseWrapper
from .loop import SamplingState, sample_ddit
from .recorder import Recorder
from .step_caches import StepCaches
from .stochastic import sample_sigma_subset
from .trace import Trace
from .upscalers import LateSwitchUpscaler, get_adapter_scales, iter_adapter_notes, select_learned_upscaler


@dataclass(frozen=True)
class SamplingRun:
    """Takes the arguments of Sampler.sample. `executor` has no further wrappers, and calls the user's sampler."""

    config: ScheduleConfig
    vae: Any
    trace: Trace
    on_step: Callable[[], None]
    executor: WrapperExecutor

    def __call__(
        self, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, noise: Tensor,
        latent_image: Tensor | None = None, denoise_mask: Tensor | None = None, *args: Any, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        family, adapter = get_model_family(guider.model_patcher), get_adapter(guider.model_patcher)
        options, latents = extra_args["model_options"], SamplerLatents(noise, latent_image, denoise_mask)
        sampler, adapter_config = self.executor.class_obj, adapter.config if adapter else None
        context = build_sampling_context(family, guider, sampler, sigmas, options, latents, adapter_config)
        vae_cost = family.estimate_vae_cost(self.vae, context) if self.vae else None
        context = context.with_upscalers(select_learned_upscaler(guider, context, bool(self.vae)), vae_cost)
        plan = create_plan(self.config, context)
        self._add_notes(family, context, plan, adapter)
        sample_baseline = partial(self.executor, guider, sigmas, extra_args, callback, *latents, *args, **kwargs)
        if plan.is_baseline:
            return sample_baseline()

        upscaler = LateSwitchUpscaler(context, family, self.vae, guider, options, latents)
        conditioning = None if plan.downscale_cost is None else upscaler.downscale_conditioning()
        get_scales = partial(get_adapter_scales, context, plan)
        denoiser = MultiScaleDenoiser(context, family, options, conditioning, get_scales)
        recorder = Recorder(self.trace, context, plan, self.on_step)
        state = SamplingState(self.config, context, plan, latents.split_mask(), denoiser, upscaler, recorder)
        is_solver = plan.skip_mode is SkipMode.SOLVER
        wrapper = None if is_solver else PredictNoiseWrapper(state, options, noise, denoise_mask)

        guider_options = guider.model_options
        try:
            guider.model_options = denoiser.add_wrappers(guider_options, wrapper)  # PREDICT_NOISE is read from there
            run_args = {**extra_args, "model_options": denoiser.add_wrappers(options, wrapper)}
            run_callback = wrapper.wrap_callback(callback) if wrapper else callback
            sample = self._get_sample_method(state, conditioning)
            latent = sample(guider, sigmas, run_args, run_callback, *latents, *args, **kwargs)
        finally:
            guider.model_options = guider_options
            denoiser.close()
        recorder.finish_trace(state.items[0])
        latent = wrapper.apply_final_offset(latent) if wrapper else latent
        return latent if latent.isfinite().all() else self._rerun_as_baseline(sample_baseline, options)

    def _get_sample_method(
        self, state: SamplingState, conditioning: DownscaledConditioning | None
    ) -> Callable[..., Tensor]:
        """Return the user's sampler, or a copy of that KSAMPLER with the sampler function for the plan's skip mode."""
        plan, sampler = state.plan, copy.copy(self.executor.class_obj)
        if plan.skip_mode is SkipMode.SOLVER:
            function, sampler.extra_options = partial(sample_ddit, state=state), {}
        elif plan.skip_mode is SkipMode.SIGMA_SUBSET:
            function = partial(sample_sigma_subset, sampler_function=sampler.sampler_function, state=state)
        else:
            return self.executor

        def sample_from_init_latent(model: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            assert conditioning
            return function(model, conditioning.replace_init_latent(x, plan.steps[0].sigma), *args, **kwargs)

        sampler.sampler_function = sample_from_init_latent if conditioning and plan.upscale_index else function
        return sampler.sample

    def _rerun_as_baseline(self, sample_baseline: Callable[[], Tensor], model_options: dict[str, Any]) -> Tensor:
        StepCaches(model_options).clear_history()
        latent = sample_baseline()
        cause = "" if latent.isfinite().all() else ", and so did stock: check the model and its precision"
        self.trace.record_baseline_rerun(f"the accelerated run ended with NaN or infinite values{cause}")
        return latent

    def _add_notes(self, family: ModelFamily, context: SamplingContext, plan: Plan, adapter: Adapter | None) -> None:
        """Add to the trace why `plan` is not faster, and a hint if the VAE would make it so."""
        config, trace = self.config, self.trace
        trace.add_notes(*plan.constraints, *iter_adapter_notes(context, plan, adapter) if adapter else ())
        trace.add_notes(*family.get_notes(plan))
        if config.mode == "guarded" and config.threshold:
            trace.config_note = f"{trace.config_note} The threshold is ignored: only paper mode reads it.".strip()
        if context.upscaler is DCT_UPSCALER and config.mode != "paper":
            vae_plan = create_plan(config, context.with_upscalers(None, family.estimate_vae_cost(None, context)))
            speedup = vae_plan.compute_speedup(context)
            if vae_plan.upscale_index is not None and speedup >= MIN_SPEEDUP * plan.compute_speedup(context):
                trace.hint = f"With the VAE connected, large patches would last longer, at about {speedup:.1f}x."
