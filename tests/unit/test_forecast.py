"""The velocity forecaster, velocity sigmas, and the noise that samplers add."""

import math
from itertools import pairwise

import pytest
import torch

from ddit_core.ops.flow import SolverOrder, compute_velocity_sigmas
from ddit_core.ops.forecaster import VelocityForecaster
from ddit_core.ops.noise import NoiseDetector, merge_noise_draws
from ddit_core.planning.sigmas import get_simple_sigmas

A, B, C = torch.randn(3, 1, 3, 17, 26, generator=torch.Generator().manual_seed(0))


def fit_forecaster(velocity, sigmas, stream_lengths=()):
    forecaster = VelocityForecaster(stream_lengths)
    for sigma in sigmas:
        forecaster.add_velocity(sigma, velocity(sigma)[None])
    return forecaster


def test_linear_velocity_is_forecast_exactly():
    forecaster = fit_forecaster(lambda sigma: A + B * sigma, [0.9, 0.8, 0.7, 0.5, 0.7, 0.6])
    assert torch.allclose(forecaster.predict_velocity(0.4)[0], A + B * 0.4, atol=1e-5)


@pytest.mark.parametrize("sigmas", [[1, 0.9], [1, 0.9, 0.8], [1, 0.9999, 0.9]])
def test_slope_ignores_pure_noise(sigmas):
    forecaster = fit_forecaster(lambda sigma: A + B * (sigma > 0.99), sigmas)
    assert torch.allclose(forecaster.predict_velocity(0.5)[0], A, atol=1e-5)


def test_oscillating_stream_is_damped_regardless_of_its_size():
    video, audio = A.flatten(), B.flatten()[:8] / 100

    def compute_velocity(sigma):
        return torch.cat([video * sigma, audio * (sigma == 0.8)])[None, None]

    forecast = fit_forecaster(compute_velocity, [0.9, 0.8, 0.7], (len(video), 8)).predict_velocity(0.6).flatten()
    assert torch.allclose(forecast, torch.cat([0.6 * video, -0.35 * audio]), atol=1e-5)


@pytest.mark.parametrize("sigmas", [[0.9, 0.88, 0.86], [0.9, 0.6, 0.5]])
def test_third_difference_equals_that_of_euler_steps_at_any_spacing(sigmas):
    def compute_velocity(sigma):
        return A * sigma**2 + B * sigma

    latents = [C.double()]
    for index in range(3):
        latents.append(latents[-1] - 0.1 * compute_velocity(0.9 - 0.1 * index))
    difference = fit_forecaster(compute_velocity, sigmas).compute_third_difference(lambda sigma: 0.1)
    assert torch.allclose(difference, -torch.stack(latents).diff(3, dim=0)[0].float(), atol=1e-5)


def test_velocity_sigmas_reproduce_an_exponential_multistep_sampler():
    sigmas, x, old_denoised = get_simple_sigmas(8, 3), 1.0, None
    for index, (sigma, sigma_next) in enumerate(pairwise(sigmas)):
        denoised, ratio = x - sigma * (2 + 3 * sigma), sigma_next / sigma
        x = denoised + ratio * (x - denoised)
        if index and sigma_next:
            x += (ratio - 1 - math.log(ratio)) * (denoised - old_denoised) / math.log(sigmas[index - 1] / sigma)
        old_denoised = denoised
    velocities = [2 + 3 * sigma for sigma in compute_velocity_sigmas(sigmas, SolverOrder.SECOND_LOG_SIGMA)]
    step_sizes = [sigma_next - sigma for sigma, sigma_next in pairwise(sigmas)]
    assert 1 + math.sumprod(step_sizes, velocities) == pytest.approx(x)


def test_detector_distinguishes_noise_from_linear_combinations_inside_the_mask():
    mask = torch.arange(26).expand(A.shape) < 13
    detector = NoiseDetector(A, mask)
    detector.extend_basis([A, B])
    assert not detector.detect_noise(torch.where(mask, 0.7 * A - 2 * B, C))
    assert detector.detect_noise(0.7 * A - 2 * B + 0.01 * C)


def test_detector_assumes_noise_under_an_empty_mask():
    detector = NoiseDetector(A, torch.zeros_like(A, dtype=torch.bool))
    detector.extend_basis([A])
    assert detector.detect_noise(A)


@pytest.mark.parametrize("draws_per_step", [1, 2])
def test_merged_noise_has_unit_norm_over_the_spanned_draws(draws_per_step):
    sigmas, draws = get_simple_sigmas(10, 3), iter(torch.eye(18))
    sample_noise = merge_noise_draws(lambda sigma, sigma_next: next(draws), sigmas, draws_per_step)
    for start, stop in pairwise([0, 1, 4, 9]):
        noise = sample_noise(sigmas[start], sigmas[stop])
        assert noise.nonzero().flatten().tolist() == list(range(start * draws_per_step, stop * draws_per_step))
        assert float(noise.norm()) == pytest.approx(1)
