"""Runs the sampling loop without ComfyUI, on a model whose velocity is a given function of sigma."""

import math
from functools import partial
from itertools import count, pairwise

import torch

from ddit_core.ops.shapes import LatentLayout
from ddit_core.planning.config import ScheduleConfig
from ddit_core.planning.planner import create_plan
from ddit_core.planning.profile import ModelProfile, PowerSpectrum
from ddit_core.planning.sigmas import SigmaSchedule, get_simple_sigmas
from ddit_core.planning.types import (
    Constraint,
    Feature,
    SamplerInfo,
    SamplerKind,
    SamplingContext,
    SkipMode,
    UpscalerInfo,
)
from ddit_core.sampling.loop import SamplingState, sample_ddit
from ddit_core.sampling.recorder import Evaluation, Recorder
from ddit_core.sampling.trace import Trace

SHIFT = 3.0
SIGMAS = get_simple_sigmas(50, SHIFT)
PROFILE = ModelProfile(PowerSpectrum(1, 1), {1: 1.0, 2: 0.29, 4: 0.15}, min_side=32)
EULER = SamplerInfo("euler", SamplerKind.DETERMINISTIC)
STOCHASTIC = SamplerInfo("stochastic", SamplerKind.STOCHASTIC)
EXTERNAL = SamplerInfo("external", SamplerKind.EXTERNAL)
LATENT_UPSCALER = UpscalerInfo("a latent upscaler")
FAILURE_REASON = "the stub fails at low resolution"
NOISE = torch.randn(1, 2, 16, 16, generator=torch.Generator().manual_seed(0))


def compute_linear_velocity(sigma):
    return NOISE * (1 + sigma)


def compute_oscillating_velocity(sigma):
    return NOISE * math.sin(300 * sigma)


def create_config(**inputs):
    """Return the ScheduleConfig for DDiT Schedule's `inputs`."""
    return ScheduleConfig().with_inputs(**inputs)


def build_context(sigmas=50, shift=SHIFT, **fields):
    """Return a SamplingContext with `fields`. `sigmas` is a list, or the step count of a `simple` schedule."""
    sigmas = get_simple_sigmas(sigmas, shift) if isinstance(sigmas, int) else sigmas
    defaults = {"sampler": EULER, "profile": PROFILE, "layout": LatentLayout((16, 16)), "min_sigmas": {4: 0.97, 2: 0.9}}
    return SamplingContext(SigmaSchedule(sigmas, shift), **defaults | fields)


def evaluate_model(call_model, patch_scale):
    """A denoiser whose prediction is the same at every `patch_scale`."""
    return Evaluation(call_model(), patch_scale)


def create_failing_denoiser(call_count):
    """Return a denoiser that falls back to full resolution after its first `call_count` calls."""
    call_indices = count()

    def evaluate_or_fail(call_model, patch_scale):
        if next(call_indices) < call_count or patch_scale == 1:
            return evaluate_model(call_model, patch_scale)
        return Evaluation(call_model(), 1, Constraint(Feature.LOW_RESOLUTION, FAILURE_REASON))

    return evaluate_or_fail


def compute_zero_residual(denoised, batch_indices):
    """An upscaler that equals the DCT."""
    return torch.zeros_like(denoised)


def create_state(config, context, masks=(None,), denoiser=evaluate_model, upscale=compute_zero_residual):
    """Return the SamplingState of a new run, whose Trace is `recorder.trace`."""
    plan, trace = create_plan(config, context), Trace(config.name)
    trace.add_notes(*plan.constraints)
    return SamplingState(config, context, plan, masks, denoiser, upscale, Recorder(trace, context, plan, lambda: None))


def finish_trace(state):
    state.recorder.finish_trace(state.items[0])
    return state.recorder.trace


def simulate_run(
    config, sigmas=50, velocity=compute_linear_velocity, x=NOISE, mask=None, denoiser=evaluate_model,
    upscale=compute_zero_residual, **fields,
):  # fmt: skip
    """Return the Trace and the final latent of an Euler run from `x`. `sigmas` and `fields` go to build_context."""
    context = build_context(sigmas, **fields)
    state, sigmas = create_state(config, context, [mask] * len(x), denoiser, upscale), context.schedule.sigmas

    def predict_denoised(x, sigma):
        return [x - sigma * velocity(sigma)]

    def apply_model(x, sigma, model_options):
        return predict_denoised(x, float(sigma.numpy()[0]))[0]  # through NumPy, since a test counts tensor reads

    if state.plan.skip_mode is SkipMode.SOLVER:
        extra_args = {"model_options": {"transformer_options": {"sample_sigmas": torch.tensor(sigmas)}}}
        x = sample_ddit(apply_model, x, torch.tensor(sigmas), extra_args, disable=True, state=state)
    else:
        for index, (sigma, sigma_next) in enumerate(pairwise(sigmas)):
            (denoised,), _ = state.predict_denoised(partial(predict_denoised, x, sigma), x, index, sigma)
            x = torch.lerp(denoised, x, sigma_next / sigma)
    return finish_trace(state), x


def simulate_trace(config, *args, **kwargs):
    return simulate_run(config, *args, **kwargs)[0]


def get_patch_scales(trace):
    return [step.patch_scale for step in trace.steps]


def get_evaluation_indices(trace):
    return [step.index for step in trace.steps if not step.skip_kind]
