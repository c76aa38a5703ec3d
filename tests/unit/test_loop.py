"""The sampling loop: forecasts, corrections, replanning, and samplers that run their own loop."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddit_core.planning.config import PRESETS
from ddit_core.planning.types import Constraint, Feature

from .simulation import (
    EXTERNAL,
    FAILURE_REASON,
    LATENT_UPSCALER,
    NOISE,
    SIGMAS,
    build_context,
    compute_linear_velocity,
    create_config,
    create_failing_denoiser,
    create_state,
    finish_trace,
    get_evaluation_indices,
    get_patch_scales,
    simulate_run,
    simulate_trace,
)

BALANCED, FAST, FAITHFUL = PRESETS["balanced"], PRESETS["fast"], PRESETS["faithful"]


def predict_denoised(state, index, sigma):
    """Make one call as a sampler with its own loop does, and return the correction."""
    return state.predict_denoised(lambda: [NOISE - sigma * compute_linear_velocity(sigma)], NOISE, index, sigma)[1]


def test_forecasts_follow_a_linear_velocity():
    (_, expected), (_, latent) = simulate_run(FAITHFUL.with_inputs(budget=0)), simulate_run(FAITHFUL)
    assert (latent - expected).abs().max() < 5e-3  # only the first steps have no slope


@pytest.mark.parametrize("is_refinement", [False, True])
def test_evaluation_corrects_the_forecasts_before_it(is_refinement):
    """The velocity changes between two evaluations: linearly, or twice as fast if the patch scale has decreased."""
    first, second, start = torch.randn(3, 1, 3, 17, 26, generator=torch.Generator().manual_seed(0))
    (item,) = create_state(BALANCED, build_context([0.9, 0.8, 0.65, 0.5, 0.4])).items
    item.last_patch_scale = 2 if is_refinement else 1
    item.update_forecaster(0, 0.9, item.last_patch_scale, first[None].clone())
    item.last_index, x = 0, start - 0.4 * first
    correction = item.update_forecaster(3, 0.5, 1, second[None].clone())
    steps = [(0.1, 0), (0.15, 0.25), (0.15, 0.625)]  # the step size, and the fraction of the change
    expected = start - sum(size * first.lerp(second, fraction * (1 + is_refinement)) for size, fraction in steps)
    assert torch.allclose(x + correction, expected, atol=1e-5)
    assert torch.allclose(item.forecaster.predict_denoised(expected, 0.5)[0], x - 0.5 * second, atol=1e-5)


@pytest.mark.parametrize(("manual", "is_corrected"), [("1x2p, 1xp", True), ("1xp, 1x2p", False)])
def test_switch_corrects_the_trajectory_only_if_the_patch_scale_decreases(manual, is_corrected):
    config = create_config(mode="manual", budget=6, manual=manual)
    _, latent = simulate_run(config, velocity=lambda sigma: NOISE * (sigma <= SIGMAS[25]))
    assert torch.allclose(latent, NOISE * (1 - SIGMAS[25]), atol=1e-4) != is_corrected


def test_switch_resets_the_history():
    trace = simulate_trace(create_config(budget=0, floor_4p=1, floor_2p=0.7))
    switch_index = get_patch_scales(trace).count(2)
    assert trace.steps[switch_index - 1].signal and trace.steps[switch_index + 1].signal is None


def test_conditioning_change_is_evaluated_and_resets_the_history():
    trace = simulate_trace(FAST, change_indices=frozenset({41}))
    assert (trace.steps[41].kind, trace.steps[41].reason) == ("p", "a prompt or an effect starts or ends")
    assert trace.steps[42].signal is None
    assert get_evaluation_indices(trace) == sorted([41, *get_evaluation_indices(simulate_trace(FAST))])


@pytest.mark.parametrize(
    "config", [PRESETS["draft"], create_config(mode="paper", threshold=1000)], ids=["draft", "paper"]
)
@pytest.mark.parametrize("call_count", [0, 3])
def test_low_resolution_failure_upscales_at_once_and_continues_at_full_resolution(config, call_count):
    upscale_calls = []

    def record_upscale(denoised, batch_indices):
        upscale_calls.append(batch_indices)
        return torch.zeros_like(denoised)

    denoiser = create_failing_denoiser(call_count)
    trace, latent = simulate_run(config, denoiser=denoiser, upscale=record_upscale, upscaler=LATENT_UPSCALER)
    kinds = [step.kind for step in trace.steps if not step.skip_kind]
    assert kinds[:call_count] == ["2p"] * call_count and set(kinds[call_count:]) == {"p"}
    assert upscale_calls == ([[0]] if call_count else [])
    assert trace.notes == [("large patches end early: " if call_count else "no large patches: ") + FAILURE_REASON]
    assert (latent - simulate_run(FAITHFUL.with_inputs(budget=0))[1]).abs().max() < 0.05 * NOISE.abs().max()


def test_skipping_constraint_in_mid_run_evaluates_every_later_step():
    state = create_state(FAITHFUL, build_context(sampler=EXTERNAL))
    for index, sigma in enumerate(SIGMAS[:-1]):
        if index == 20:
            state.replan_with_constraint(Constraint(Feature.SKIPPING, "fresh noise"))
        predict_denoised(state, index, sigma)
    trace = finish_trace(state)
    assert get_evaluation_indices(trace)[-30:] == list(range(20, 50)) and trace.counts["forecast"] > 0
    assert trace.notes == ["no steps are skipped: fresh noise"]


def test_second_call_in_a_step_is_forecast_and_shares_its_record():
    state = create_state(replace(FAITHFUL, pinned=True), build_context(sampler=EXTERNAL))
    for index, (sigma, sigma_next) in enumerate(pairwise(SIGMAS)):
        predict_denoised(state, index, sigma)
        assert predict_denoised(state, index, (sigma + sigma_next) / 2) is None
    trace = finish_trace(state)
    assert get_evaluation_indices(trace) == list(state.plan.evaluation_indices)
    assert (len(trace.steps), trace.cost, trace.baseline_cost) == (50, 14, 100)


def test_evaluation_that_a_sampler_passes_over_moves_to_its_next_call():
    state = create_state(replace(FAITHFUL, pinned=True), build_context(sampler=EXTERNAL))
    *earlier_indices, omitted_index, last_index = state.plan.evaluation_indices
    for index, sigma in enumerate(SIGMAS[:-1]):
        if index != omitted_index:
            predict_denoised(state, index, sigma)
    trace = finish_trace(state)
    assert get_evaluation_indices(trace) == [*earlier_indices, omitted_index + 1, last_index]
    assert trace.steps[omitted_index].kind == "left out"


def test_only_evaluations_synchronize_the_device_and_no_tensor_is_float64(monkeypatch):
    reads, dtypes, tolist = [], set(), torch.Tensor.tolist

    class DtypeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.add(getattr(result, "dtype", None))
            return result

    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))
    for name in ("item", "__float__", "__bool__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, lambda self: pytest.fail("a tensor was read other than by tolist"))
    with DtypeRecorder():
        trace = simulate_trace(BALANCED, mask=torch.ones_like(NOISE))
    assert 0 < len(reads) <= 3 * len(get_evaluation_indices(trace)) and torch.float64 not in dtypes
