"""Budgets, stages and the placement of evaluations, with the DCT as the upscaler."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddit_core.ops.flow import SolverOrder
from ddit_core.planning.config import PRESETS, ConditionLevel, ScheduleConfig
from ddit_core.planning.planner import create_plan
from ddit_core.planning.sigmas import get_simple_sigmas
from ddit_core.planning.types import Constraint, Feature, ImageConditionInfo, SkipMode

from .simulation import (
    EULER,
    EXTERNAL,
    NOISE,
    SIGMAS,
    STOCHASTIC,
    build_context,
    compute_oscillating_velocity,
    create_config,
    get_evaluation_indices,
    get_patch_scales,
    simulate_trace,
)

BALANCED, FAST, FAITHFUL = PRESETS["balanced"], PRESETS["fast"], PRESETS["faithful"]


def simulate_patch_scales(config, *args, **kwargs):
    return get_patch_scales(simulate_trace(config, *args, **kwargs))


def compute_speedups(preset_names, context):
    return [create_plan(PRESETS[name], context).compute_speedup(context) for name in preset_names]


@given(st.integers(7, 200), st.floats(4, 30), st.floats(1, 8), st.floats(0, 30))
def test_guarded_respects_budget_and_min_sigmas_with_decreasing_patch_scales(step_count, budget, shift, frequency):
    sigmas, reference_sigmas = get_simple_sigmas(step_count, shift), get_simple_sigmas(50, shift)
    trace = simulate_trace(
        create_config(budget=budget), sigmas, lambda sigma: NOISE * math.sin(frequency * sigma), shift=shift
    )
    assert [step.index for step in trace.steps] == list(range(step_count))
    assert trace.cost <= min(budget, step_count) + 1e-6
    assert get_patch_scales(trace) == sorted(get_patch_scales(trace), reverse=True)
    for step in trace.steps:
        min_sigma = {4: 0.97, 2: 0.9, 1: 0}[step.patch_scale]
        _, nearest_index = min((abs(sigma - min_sigma), index) for index, sigma in enumerate(reference_sigmas[:-1]))
        assert sigmas[step.index + 1] >= reference_sigmas[min(50, nearest_index + 2)]
        assert step.reason


@pytest.mark.parametrize(
    ("name", "min_speedup"), [("quality", 2.7), ("balanced", 4.5), ("fast", 7.1), ("faithful", 3.5)]
)
def test_presets_use_their_budget(name, min_speedup):
    trace = simulate_trace(PRESETS[name], velocity=compute_oscillating_velocity)
    assert min_speedup <= trace.speedup < min_speedup * 1.1
    assert (max(get_patch_scales(trace)) > 1) == (name in ("balanced", "fast"))


def test_short_4p_stage_is_dropped_only_from_automatic_plans_with_a_budget():
    assert simulate_patch_scales(BALANCED)[0] == 2
    assert simulate_patch_scales(ScheduleConfig(), min_sigmas={4: 0.9, 2: 0.8})[0] == 4
    assert simulate_patch_scales(create_config(budget=0))[0] == 4
    assert simulate_patch_scales(create_config(floor_4p=0.97))[0] == 4


def test_larger_budget_switches_earlier_unless_min_sigma_is_set():
    fast_count, balanced_count = (simulate_patch_scales(config).count(2) for config in (FAST, BALANCED))
    assert fast_count > balanced_count > 0
    assert simulate_patch_scales(create_config(budget=15, floor_2p=0.9)).count(2) == fast_count


def test_front_load_and_last_gap_move_evaluations():
    def get_indices(**inputs):
        return get_evaluation_indices(simulate_trace(FAITHFUL.with_inputs(budget=10, pinned=True, **inputs)))

    assert get_indices(front_load=1, last_gap=1) == list(range(0, 50, 5))
    assert sum(get_indices(front_load=3)) < sum(get_indices())
    assert get_indices(last_gap=1)[-1] < get_indices()[-1]


def test_manual_schedule_is_exact_scales_with_step_count_and_spans_split_sigmas():
    config = create_config(mode="manual", budget=0, manual="16x4p, 16x2p, 18xp")
    expected = [4] * 16 + [2] * 16 + [1] * 18
    assert simulate_patch_scales(config) == expected
    assert simulate_patch_scales(config, 25) == expected[::2]
    assert simulate_patch_scales(config, SIGMAS[:21]) + simulate_patch_scales(config, SIGMAS[20:]) == expected
    trace = simulate_trace(config.with_inputs(budget=8))
    assert get_patch_scales(trace) == expected and 7 < trace.cost <= 8


@pytest.mark.parametrize("config", [BALANCED, create_config(mode="paper", threshold=1e-9)])
def test_second_half_of_split_sigmas_runs_at_full_resolution(config):
    assert set(simulate_patch_scales(config, SIGMAS[25:])) == {1}


@pytest.mark.parametrize("sigmas", [SIGMAS[:26], SIGMAS[25:]])
def test_each_half_of_split_sigmas_gets_half_the_budget(sigmas):
    assert 4.5 < simulate_trace(BALANCED, sigmas).cost <= 5.5


def test_budget_that_covers_every_step_gives_the_baseline():
    trace = simulate_trace(FAITHFUL, 11)
    assert trace.counts == {"p": 11} and "covers all 11 steps" in trace.summary


def test_fast_downscales_only_the_first_step_of_a_few_step_run():
    assert [step.kind for step in simulate_trace(FAST, 6).steps] == ["2p"] + ["p"] * 5
    assert simulate_trace(FAST, 4, shift=1).counts == {"p": 4}


@given(
    st.integers(1, 60), st.floats(1, 12), st.sampled_from([EULER, replace(EULER, order=SolverOrder.SECOND_LOG_SIGMA)])
)
def test_balanced_is_baseline_up_to_6_steps_and_gains_a_third_above(step_count, shift, sampler):
    context = build_context(step_count, shift, sampler=sampler)
    plan = create_plan(BALANCED, context)
    assert plan.is_baseline if step_count <= 6 else plan.compute_speedup(context) >= 1.33


@pytest.mark.parametrize("sampler", [EULER, STOCHASTIC, EXTERNAL])
@given(step_count=st.integers(1, 60))
def test_presets_are_ordered_by_speedup(sampler, step_count):
    context = build_context(step_count, sampler=sampler)
    speedups = compute_speedups(["quality", "faithful", "balanced", "fast"], context)
    assert speedups == sorted(speedups) and (step_count < 24 or len(set(speedups)) == 4)


def test_presets_are_ordered_by_speedup_without_skipping():
    context = build_context(30, constraints=(Constraint(Feature.SKIPPING, "a cache"),))
    speedups = compute_speedups(["faithful", "quality", "balanced", "fast"], context)
    assert speedups == sorted(set(speedups))


@pytest.mark.parametrize("step_count", [7, 8, 9, 10, 11])
def test_fast_evaluates_the_last_two_steps_of_a_short_run(step_count):
    indices = create_plan(FAST, build_context(step_count)).evaluation_indices
    assert indices[-2:] == (step_count - 2, step_count - 1) and len(indices) == step_count * 5 // 8


@pytest.mark.parametrize(("step_count", "min_speedup"), [(20, 1.4), (30, 2)])
def test_stochastic_sampler_runs_on_a_sigma_subset(step_count, min_speedup):
    context = build_context(step_count, sampler=STOCHASTIC)
    plan = create_plan(BALANCED, context)
    assert plan.skip_mode is SkipMode.SIGMA_SUBSET and plan.compute_speedup(context) >= min_speedup


@pytest.mark.parametrize(("step_count", "min_sigma"), [(12, 0.9), (22, 0.9), (25, 0.97)])
def test_low_resolution_is_not_used_if_skipping_gives_the_same_speedup(step_count, min_sigma):
    trace = simulate_trace(BALANCED, step_count, min_sigmas={2: min_sigma})
    assert set(get_patch_scales(trace)) == {1} and "No large patches" in trace.summary


def test_image_condition_allows_low_resolution_only_in_fast_or_a_custom_schedule():
    conditions = ImageConditionInfo(ConditionLevel.ANY)
    max_patch_scales = {
        config.name: max(simulate_patch_scales(config, image_conditions=conditions))
        for config in (BALANCED, FAST, ScheduleConfig())
    }
    assert max_patch_scales == {"balanced": 1, "fast": 2, "guarded": 2}
