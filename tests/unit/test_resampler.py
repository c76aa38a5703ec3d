"""Resizing kernels, resamplers, and the minimum sigmas."""

from functools import partial

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d, interpolate, pixel_shuffle, pixel_unshuffle

from ddit_core.ops.resampler import DCTResampler, PaperResampler
from ddit_core.ops.resize import build_area_matrix, build_dct_matrix, build_low_pass_matrix, resize_latent
from ddit_core.ops.upscale import resize_frames, upscale_with_wraparound
from ddit_core.planning.profile import ModelProfile, PowerSpectrum

sides = st.integers(1, 70)
patch_scales = st.sampled_from([2, 4])


def create_noise(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@given(sides, sides, patch_scales)
def test_downscale_crops_the_2d_dct(height, width, patch_scale):
    x, shape = create_noise(2, 3, height, width), DCTResampler((height, width), patch_scale).low_resolution_shape
    spectrum = scipy.fft.dctn(x.numpy(), axes=(-2, -1), norm="ortho")[..., : shape[0], : shape[1]]
    expected = scipy.fft.idctn(spectrum, axes=(-2, -1), norm="ortho")
    assert np.allclose(resize_latent(x, shape, build_dct_matrix), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(64, 64), (135, 240), (75, 100)])
@pytest.mark.parametrize("patch_scale", [2, 4])
def test_downscaled_noise_is_white_at_the_shifted_sigma(shape, patch_scale):
    resampler, sigma = DCTResampler(shape, patch_scale), torch.tensor(0.9)
    model_input = resampler.downscale_input((1 - sigma) * 3 + sigma * create_noise(16, 16, *shape), sigma)
    shifted_sigma = resampler.shift_sigma(sigma)
    noise = (model_input - (1 - shifted_sigma) * 3) / shifted_sigma
    assert abs(noise.mean()) < 0.02
    assert noise.std() == pytest.approx(1, abs=0.02)
    assert abs((noise[..., 1:] * noise[..., :-1]).mean()) < 0.02
    assert abs((noise[..., 1:, :] * noise[..., :-1, :]).mean()) < 0.02


@given(sides, sides, patch_scales, st.floats(0.05, 1))
def test_exact_low_resolution_prediction_gives_the_velocity_of_a_band_limited_latent(height, width, patch_scale, sigma):
    resampler, sigma = DCTResampler((height, width), patch_scale), torch.tensor(sigma)
    prediction = create_noise(1, 2, 3, *resampler.low_resolution_shape)
    latent = resize_latent(prediction, resampler.shape, build_low_pass_matrix)
    noise = create_noise(1, 2, 3, height, width).flip(1)
    x = (1 - sigma) * latent + sigma * noise
    model_input, shifted_sigma = resampler.downscale_input(x, sigma), resampler.shift_sigma(sigma)
    downscaled_noise = resize_latent(noise, resampler.low_resolution_shape, build_dct_matrix)
    assert torch.allclose(model_input, (1 - shifted_sigma) * prediction + shifted_sigma * downscaled_noise, atol=1e-4)
    denoised = resampler.upscale_denoised(x, sigma, model_input, prediction)
    assert torch.allclose((x - denoised) / sigma, noise - latent, atol=1e-3)


@pytest.mark.parametrize("pack_size", [2, 8])
def test_packed_latent_is_resized_as_unpacked(pack_size):
    ramp = torch.arange(12.0 * pack_size).expand(1, 1, 8 * pack_size, -1)
    resized = resize_latent(pixel_unshuffle(ramp, pack_size), (4, 6), build_area_matrix, pack_size)
    assert torch.allclose(pixel_shuffle(resized, pack_size), avg_pool2d(ramp, 2))


@given(sides, sides)
def test_area_kernel_preserves_a_masks_range_and_mean(height, width):
    mask = (create_noise(1, 1, height, width) > 0).float()
    resized = resize_latent(mask, DCTResampler((height, width), 2).low_resolution_shape, build_area_matrix)
    assert resized.min() >= 0 and resized.max() <= 1 + 1e-6
    assert abs(resized.mean() - mask.mean()) < 1e-5


@pytest.mark.parametrize("patch_scale", [2, 4])
def test_paper_resampler_inverts_bilinear_upscaling_of_each_patch(patch_scale):
    patch, sigma = create_noise(1, 3, 2, 2), torch.tensor(0.5)
    x = interpolate(patch, scale_factor=patch_scale, mode="bilinear")
    resampler = PaperResampler((2 * patch_scale, 2 * patch_scale), patch_scale)
    assert torch.allclose(resampler.downscale_input(x, sigma), patch, atol=1e-5)
    assert torch.allclose(resampler.upscale_denoised(x, sigma, patch, 0 * patch), 0 * x, atol=1e-5)
    assert resampler.shift_sigma(sigma) == 0.5


@given(sides, sides, patch_scales, st.sampled_from([DCTResampler, PaperResampler]))
def test_resamplers_tile_and_restore_any_shape(height, width, patch_scale, resampler_class):
    x, sigma = create_noise(1, 2, height, width), torch.tensor(0.5)
    resampler = resampler_class((height, width), patch_scale)
    model_input, tiled = resampler.downscale_input(x, sigma), resampler.tile_input(x, sigma)
    token_grid = [-(-side // 2) for side in model_input.shape[-2:]]
    assert token_grid == [side / (2 * patch_scale) for side in tiled.shape[-2:]]
    assert resampler.upscale_denoised(x, sigma, model_input, model_input).shape == x.shape
    assert resampler.untile_velocity(tiled).shape == x.shape


def test_min_sigmas_match_the_speed_papers_rule():
    flux, wan = ModelProfile(PowerSpectrum(203.6, 1.92), {}), ModelProfile(PowerSpectrum(219.5, 2.42), {})
    assert flux.compute_min_sigmas((128, 128)) == pytest.approx({2: 0.920, 4: 0.982}, abs=5e-4)
    assert wan.compute_min_sigmas((60, 104))[2] == pytest.approx(0.928, abs=1e-3)
    assert wan.compute_min_sigmas((60, 104), min_shifted_sigma=0.9)[2] == pytest.approx(1.8 / 1.9)


def test_frame_upscale_preserves_flat_colors_and_sharpens_edges():
    frames = torch.full((2, 8, 8, 3), 0.3)
    frames[1, :, 4:] = 0.7
    upscaled, bicubic = resize_frames(frames, (16, 18)), interpolate(frames.movedim(-1, 1), (16, 18), mode="bicubic")
    assert upscaled.shape == (2, 16, 18, 3) and torch.allclose(upscaled[0], torch.tensor(0.3))
    assert upscaled[1].diff(dim=1).max() > bicubic[1].diff(dim=-1).max()


@pytest.mark.parametrize("tiling", [(True, False), (False, True)])
def test_wraparound_upscale_commutes_with_a_roll_on_the_tiled_axis_alone(tiling):
    def upscale_latent(latent):
        return upscale_with_wraparound(partial(interpolate, mode="bicubic"), latent, (12, 20), tiling)

    latent = create_noise(1, 2, 6, 10)
    commutes = [
        torch.allclose(upscale_latent(latent.roll(3, axis)), upscale_latent(latent).roll(6, axis)) for axis in (-2, -1)
    ]
    assert tuple(commutes) == tiling
