"""The DDiT paper's scheduler, with and without an upscaler."""

import pytest
import torch

from ddit_core.planning.config import ScheduleConfig

from .simulation import (
    LATENT_UPSCALER,
    NOISE,
    build_context,
    compute_oscillating_velocity,
    create_state,
    finish_trace,
    get_evaluation_indices,
    get_patch_scales,
    simulate_run,
    simulate_trace,
)

PAPER = ScheduleConfig("paper").with_inputs(mode="paper", budget=0, threshold=0.002)


def create_velocity(onset_sigma):
    """Return a velocity that is 0 down to `onset_sigma`, where its third difference has a spike."""
    return lambda sigma: NOISE * 3 * max(0, onset_sigma - sigma) ** 0.5


@pytest.mark.parametrize("order", [1, 2, 3])
def test_selects_largest_patch_scale_under_threshold(order):
    """The latents are constant, then alternate in blocks of 4 cells, then alternate per cell, then are constant."""
    blocks = NOISE[..., :4, :4].repeat_interleave(4, -1).repeat_interleave(4, -2)
    latents = [0 * NOISE] * 5 + [blocks * (-1) ** i for i in range(5)] + [NOISE * (-1) ** i for i in range(5)]
    latents += [NOISE] * 5
    context = build_context(20, min_sigmas={4: 0.99, 2: 0.99})
    state = create_state(PAPER.with_inputs(order=order, budget=3, threshold=0), context)
    for index, x in enumerate(latents):
        state.predict_denoised(lambda x=x: [x], x, index, context.schedule.sigmas[index])
    trace = finish_trace(state)
    assert get_patch_scales(trace) == [4] * 5 + [2] * 5 + [1] * (4 + order) + [4] * (6 - order)
    assert [step.signal is None for step in trace.steps[:4]] == [True] * order + [False] * (4 - order)
    assert trace.threshold == 0.001 and len(get_evaluation_indices(trace)) == 20
    assert (trace.crossing.index, trace.crossing.patch_scale) == (5, 4)


def test_upscales_where_the_signal_crosses_the_threshold():
    early, late = (
        simulate_trace(PAPER, velocity=create_velocity(sigma), upscaler=LATENT_UPSCALER) for sigma in (0.8, 0.5)
    )
    assert get_patch_scales(early).count(2) < get_patch_scales(late).count(2)
    for trace in early, late:
        index = get_patch_scales(trace).count(2)
        assert get_patch_scales(trace) == [2] * index + [1] * (50 - index) and trace.crossing.index == index
        assert trace.upscaler_name == LATENT_UPSCALER.name
        assert trace.steps[index - 1].signal[2] < trace.threshold <= trace.steps[index].signal[2]
        assert f"at step {index + 1} the signal was {trace.crossing.signal:.2g}" in trace.format_table()


def test_upscale_lies_between_min_sigma_and_last_step():
    oscillating, constant = (
        simulate_trace(PAPER, velocity=velocity, upscaler=LATENT_UPSCALER)
        for velocity in (lambda sigma: 100 * compute_oscillating_velocity(sigma), lambda sigma: 0 * NOISE)
    )
    assert get_patch_scales(oscillating).count(2) == oscillating.threshold_start_index > 3
    assert get_patch_scales(constant).count(2) == 49
    assert "stayed under the threshold" in constant.describe_decisions()


def test_batch_items_upscale_independently():
    def compute_residual(denoised, batch_indices):
        residual = torch.zeros_like(denoised)
        residual[batch_indices] = 0.1 * denoised[batch_indices]
        return residual

    def simulate_batch(*onset_sigmas):
        def compute_velocity(sigma):
            return torch.cat([create_velocity(onset_sigma)(sigma) for onset_sigma in onset_sigmas])

        x = NOISE.repeat(len(onset_sigmas), 1, 1, 1)
        return simulate_run(PAPER, velocity=compute_velocity, x=x, upscale=compute_residual, upscaler=LATENT_UPSCALER)

    trace, latents = simulate_batch(0.8, 0.5)
    assert torch.allclose(latents, torch.cat([simulate_batch(sigma)[1] for sigma in (0.8, 0.5)]))
    assert "needed different patch sizes" in trace.summary
