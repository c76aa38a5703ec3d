"""The comparison's metrics against independent calculations."""

import numpy as np
import pytest
import scipy.linalg
import torch

from ddit_core.benchmark.scores.metrics import Moments, compare_frames, compute_frechet_distance, estimate_distance


def generate_features(image_count, seed, shift=0.0):
    """Return [30, 4] features per image. The patches of one image have a common offset, as real ones do."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(30, 4, generator=generator) + 0.5 * torch.randn(4, generator=generator) + shift
        for _ in range(image_count)
    ]


def estimate_excess(seed, shift, baseline_seed=0):
    """Return the distance of a shifted set to a target set, minus that of a baseline set."""
    baseline, target = (Moments(generate_features(16, baseline_seed + offset), 16) for offset in (0, 1))
    shifted = Moments(generate_features(16, seed, shift), 16)
    return estimate_distance(shifted, target) - estimate_distance(baseline, target)


def test_frechet_distance_matches_scipy():
    first, second = generate_features(5, 0), generate_features(6, 1, 0.7)
    a, b = (torch.cat(features).double().numpy() for features in (first, second))
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    assert compute_frechet_distance(Moments(first, 2), Moments(second)) == pytest.approx(expected, rel=1e-4)


def test_excess_distance_measures_shift_with_calibrated_error():
    estimates = [estimate_excess(3 * n + 2, shift=1, baseline_seed=3 * n) for n in range(20)]
    values = [estimate.value for estimate in estimates]
    assert np.mean(values) == pytest.approx(4, abs=0.4)
    assert np.mean([estimate.error for estimate in estimates]) == pytest.approx(np.std(values), rel=0.35)
    assert estimate_excess(0, shift=0).value == 0


def test_paired_difference_cancels_common_error():
    first, second = estimate_excess(2, shift=1), estimate_excess(2, shift=1.05)
    assert (second - first).value == pytest.approx(second.value - first.value)
    assert (second - first).error < first.error / 10


def test_frame_metrics_match_known_values():
    baseline = torch.randint(0, 100, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    expected = {"psnr": 100, "ssim": 1, "sharpness": 1, "frame_change": 1}
    assert compare_frames(baseline, baseline) == pytest.approx(expected)
    assert compare_frames(baseline + 5, baseline)["psnr"] == pytest.approx(20 * np.log10(255 / 5))
    doubled = compare_frames(baseline * 2, baseline)
    assert (doubled["sharpness"], doubled["frame_change"]) == pytest.approx((2, 2))
