"""Runs an ancestral or SDE sampler on a subset of the sigmas, with the noise that the full schedule would draw."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

from comfy.k_diffusion import sampling
from torch import Tensor

from ..ops.noise import NoiseSampler, merge_noise_draws
from ..planning.types import Plan
from .loop import SamplingState
from .samplers import NOISE_DRAWS_PER_STEP


def sample_sigma_subset(
    model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], callback: Any = None,
    *, sampler_function: Callable[..., Tensor], state: SamplingState, **options: Any,
) -> Tensor:  # fmt: skip
    """Return the result of `sampler_function` on the plan's evaluated `sigmas`, in two parts around a late switch."""
    name, plan = state.context.sampler.name, state.plan
    options.setdefault("noise_sampler", _create_noise_sampler(name, x, sigmas, extra_args.get("seed")))
    # Third-order solvers overshoot at large step sizes, and euler_ancestral's first order loses texture.
    if name.startswith("dpmpp_3m_sde"):
        sampler_function = sampling.sample_dpmpp_2m_sde
    elif name.startswith("sa_solver"):
        options |= {"predictor_order": 2, "corrector_order": 2}
    elif name == "euler_ancestral":
        model = ExtrapolatingModel(model, _iter_extrapolation_weights(plan, sigmas.tolist()))
    subset, last_step = sigmas[[*plan.evaluation_indices, -1]], {}

    def sample_range(x: Tensor, start: int, stop: int) -> Tensor:
        def report_step(step: dict[str, Any]) -> None:
            last_step["denoised"] = step["denoised"]
            if callback:
                callback(step | {"i": step["i"] + start})

        return sampler_function(
            model, x, subset[start : stop + 1], extra_args=extra_args, callback=report_step, **options
        )

    if switch_position := sum(index < (plan.upscale_index or 0) for index in plan.evaluation_indices):
        x = sample_range(x, 0, switch_position)
        if state.plan.upscale_index is not None:  # unless a low-resolution call has failed
            x = state.upscale_latent(x, float(subset[switch_position]), last_step["denoised"])
    return sample_range(x, switch_position, len(subset))


def _create_noise_sampler(name: str, x: Tensor, sigmas: Tensor, seed: int | None) -> NoiseSampler:
    """Return a noise sampler for the subset that follows the draws of the sampler `name` on all `sigmas`."""
    draw_noise = sampling.default_noise_sampler(x, seed)
    if name == "exp_heun_2_x0_sde":  # the second of a step's two draws has a weight of 0
        merged = merge_noise_draws(lambda *ends: (draw_noise(*ends), draw_noise(*ends))[0], sigmas.tolist(), 1)
        noise_samplers = cycle([merged, lambda *ends: x.new_zeros(())])
        return lambda *ends: next(noise_samplers)(*ends)
    if draws_per_step := NOISE_DRAWS_PER_STEP[name]:
        return merge_noise_draws(draw_noise, sigmas.tolist(), draws_per_step)
    return sampling.BrownianTreeNoiseSampler(x, sigmas[sigmas > 0].min(), sigmas.max(), seed, cpu="_gpu" not in name)


def _iter_extrapolation_weights(plan: Plan, sigmas: list[float]) -> Iterator[float]:
    """Yield, per merged step, the distance to the mean of its n original steps, over the previous step's length.

    That distance is (1 - 1 / n) / 2 of its own length. Lengths are in log(sigma / (1 - sigma)).
    """
    indices = [*plan.evaluation_indices, len(sigmas) - 1]
    for previous, index, following in zip([0, *indices], indices, indices[1:], strict=False):
        starts_stage = index == 0 or plan.steps[index].patch_scale != plan.steps[previous].patch_scale
        if starts_stage or sigmas[previous] >= 1 or sigmas[following] <= 0:
            yield 0.0
        else:
            a, b, c = (math.log(sigmas[i] / (1 - sigmas[i])) for i in (previous, index, following))
            yield (1 - 1 / (following - index)) / 2 * (b - c) / (a - b)


class ExtrapolatingModel:
    """Extrapolates each prediction of `model` away from the previous one, by the next of `weights`."""

    def __init__(self, model: Any, weights: Iterator[float]) -> None:
        self.model, self.inner_model, self.weights = model, model.inner_model, weights
        self.last_denoised: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        previous, denoised, weight = self.last_denoised, self.model(*args, **kwargs), next(self.weights)
        self.last_denoised = denoised
        return denoised if previous is None else denoised.lerp(previous, -weight)
