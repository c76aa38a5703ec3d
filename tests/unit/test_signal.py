"""The DDiT paper's signal."""

import numpy as np
import pytest
import torch

from ddit_core.ops.patch_signal import SignalMonitor

from .simulation import build_context, create_config, create_state

A, B = torch.randn(2, 1, 3, 17, 26, generator=torch.Generator().manual_seed(0))


def measure_signal(difference, quantile=0.4, mask=None):
    """Return the signal at 4p, 2p and p, and the heatmap."""
    monitor = SignalMonitor(patch_size=2, pack_size=1, quantile=quantile, mask=mask)
    monitor.measure_signal(difference, step_patch_scale=1)
    return [monitor.signal[scale] for scale in (4, 2, 1)], monitor.heatmaps[1]


@pytest.mark.parametrize("quantile", [0.0, 0.4, 0.73, 1.0, None])
def test_signal_is_a_quantile_of_the_patch_deviations(quantile):
    expected = []
    for side in (8, 4, 2):
        corners = [(y, x) for y in range(0, 18 - side, side) for x in range(0, 27 - side, side)]
        values = [np.std(channel[y : y + side, x : x + side]) for channel in A[0].numpy() for y, x in corners]
        expected.append(np.mean(values) if quantile is None else np.quantile(values, quantile))
    assert measure_signal(A, quantile)[0] == pytest.approx(expected, rel=1e-4)


def test_signal_excludes_patches_outside_the_mask():
    mask = torch.zeros_like(A)
    mask[..., :8] = 1
    assert measure_signal(A * mask, mask=mask)[0] == pytest.approx(measure_signal(A[..., :8])[0], rel=1e-5)
    assert measure_signal(A, mask=0 * mask)[0] == [0, 0, 0]


def test_heatmap_locates_the_difference():
    difference = torch.zeros(1, 3, 2, 16, 24)
    difference[..., 4:8, 20:24] = A[0, 0, :4, :4]
    assert measure_signal(difference)[1].nonzero().tolist() == [[1, 5]]


@pytest.mark.parametrize(("order", "factor"), [(1, 1), (2, 2), (3, 6)])
def test_paper_scheduler_measures_the_finite_difference_of_its_order(order, factor, monkeypatch):
    context, differences = build_context(), []
    (item,) = create_state(create_config(mode="paper", order=order), context).items
    monkeypatch.setattr(item.monitor, "measure_signal", lambda difference, _: differences.append(difference))
    for index in range(order + 1):
        item.observe_latent(A * index**order + B, index, context)
    assert torch.allclose(differences[-1], factor * A, atol=1e-4)
