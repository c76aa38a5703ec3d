"""The error controller, and the trace's description of a run's decisions."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddit_core.ops.shapes import LatentLayout
from ddit_core.planning.config import PRESETS
from ddit_core.planning.types import Constraint, Feature

from .simulation import (
    NOISE,
    compute_linear_velocity,
    compute_oscillating_velocity,
    create_config,
    get_evaluation_indices,
    get_patch_scales,
    simulate_run,
    simulate_trace,
)

FAITHFUL = PRESETS["faithful"]
VELOCITIES = (compute_linear_velocity, compute_oscillating_velocity)


@given(st.integers(12, 120), st.sampled_from(["quality", "faithful", "balanced", "fast"]))
def test_controller_only_removes_evaluations_and_keeps_the_last_two(step_count, name):
    trace, pinned_trace = (simulate_trace(replace(PRESETS[name], pinned=flag), step_count) for flag in (False, True))
    indices, planned_indices = get_evaluation_indices(trace), get_evaluation_indices(pinned_trace)
    assert set(indices) <= set(planned_indices) and indices[-2:] == planned_indices[-2:]
    assert trace.saved_count == len(planned_indices) - len(indices) <= 0.3 * PRESETS[name].budget.evaluations


def test_only_accurate_forecasts_save_evaluations():
    linear, oscillating = (simulate_trace(FAITHFUL, velocity=velocity) for velocity in VELOCITIES)
    assert (linear.cost, oscillating.cost) == (10, 14)
    assert "4 of the planned evaluations" in linear.describe_decisions() and not oscillating.describe_decisions()


def test_error_in_a_small_region_keeps_every_evaluation():
    region = torch.zeros_like(NOISE)
    region[..., :4, :4] = 1

    def compute_velocity(sigma):
        return compute_linear_velocity(sigma).lerp(compute_oscillating_velocity(sigma), region)

    assert simulate_trace(FAITHFUL, velocity=compute_velocity).cost == 14


def test_error_in_the_audio_stream_keeps_every_evaluation():
    def compute_velocity(sigma):
        video, audio = (velocity(sigma).flatten() for velocity in VELOCITIES)
        return torch.cat([100 * video[:-8], audio[-8:]]).view(1, 1, -1)

    def compute_cost(stream_lengths):
        layout = LatentLayout((16, 16), stream_lengths=stream_lengths)
        return simulate_trace(FAITHFUL, velocity=compute_velocity, x=NOISE.view(1, 1, -1), layout=layout).cost

    assert compute_cost((504, 8)) == 14 > compute_cost(())


def test_batch_items_save_evaluations_independently_within_one_budget():
    def compute_velocity(sigma):
        return torch.cat([velocity(sigma) for velocity in VELOCITIES])

    trace, latents = simulate_run(FAITHFUL, velocity=compute_velocity, x=NOISE.repeat(2, 1, 1, 1))
    assert trace.cost == 14
    assert torch.allclose(latents, torch.cat([simulate_run(FAITHFUL, velocity=velocity)[1] for velocity in VELOCITIES]))


@pytest.mark.parametrize(
    ("step_count", "constraints"), [(8, ()), (50, (Constraint(Feature.SKIPPING, "a cache"),))], ids=["few", "cache"]
)
def test_controller_is_off_for_few_steps_and_without_skipping(step_count, constraints):
    assert not simulate_trace(PRESETS["balanced"], step_count, constraints=constraints).saved_count


@pytest.mark.parametrize("threshold", [0, 0.0005])
@pytest.mark.parametrize("name", ["balanced", "fast", "draft"])
def test_guarded_records_the_signal_but_ignores_it(name, threshold):
    def simulate_amplitude(amplitude):
        config = PRESETS[name].with_inputs(threshold=threshold)
        return simulate_trace(config, velocity=lambda sigma: amplitude * compute_oscillating_velocity(sigma))

    trace = simulate_amplitude(1e4)
    patch_scales = get_patch_scales(trace)
    assert patch_scales == get_patch_scales(simulate_amplitude(1e-4))
    assert trace.threshold is None and any(step.signal for step in trace.steps)
    assert f"same for any prompt, and 2p ended after step {patch_scales.count(2)}" in trace.describe_decisions()


def test_description_names_the_last_switch():
    trace = simulate_trace(create_config(mode="manual", budget=0, manual="10xp, 10x4p, 10x2p, 20xp"))
    assert trace.describe_decisions().endswith("2p ended after step 30: manual schedule.")


@pytest.mark.parametrize("step_count", [1, 50, 1000])
def test_report_table_lists_every_step(step_count):
    table = simulate_trace(PRESETS["balanced"], step_count, lambda sigma: NOISE * sigma**3).format_table()
    assert [int(line.split()[0]) for line in table.splitlines()[-step_count:]] == list(range(1, step_count + 1))
