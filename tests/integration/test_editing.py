"""Image editing on mini-edit, whose ground truth is known."""

from types import SimpleNamespace

import pytest
import torch

from ddit_core.demo import WEIGHTS_DIRECTORY
from ddit_core.demo.edits import Edit, EditScorer
from ddit_core.demo.prompts import parse_prompt
from ddit_core.ops.resampler import DCTResampler
from ddit_core.ops.resize import resize_latent
from ddit_core.ops.upscale import compute_upscale_residual
from ddit_core.sampling.conditioning import DownscaledConditioning

from .graphs import (
    Graph,
    apply_ddit_loader,
    count_low_resolution_steps,
    encode_prompt,
    execute_node,
    load_mini,
    set_vae_cost,
)
from .quality import build_controls

MODEL, _, VAE = load_mini("mini-edit")
EDIT = Edit(parse_prompt("two striped red circles on wavy navy"), "color", "yellow", seed=3)
SCORER = EditScorer(EDIT, 256, 256, extract_features=None)


def quantize_image(image):
    return (image.clamp(0, 1) * 255).round().byte()


def sample_edit(model):
    """Return the image and the trace."""
    reference = execute_node("VAEEncode", vae=VAE, pixels=SCORER.source / 255)[0]
    positive, negative = (
        execute_node("ReferenceLatent", conditioning=encode_prompt(text, "mini-edit"), latent=reference)[0]
        for text in ("Make the red circles YELLOW", "")
    )
    latent, trace = Graph(model, positive, negative, (1, 16, 32, 32), steps=20).sample_with_trace()
    return execute_node("VAEDecode", vae=VAE, samples={"samples": latent})[0], trace


@pytest.fixture(scope="module")
def baseline_image():
    return sample_edit(apply_ddit_loader(MODEL, "off"))[0]


def assert_edit_quality(image, baseline_image, min_psnr):
    """Assert a correct edit whose unedited area is above `min_psnr`, and that each check rejects its controls."""
    assert SCORER.is_correct(quantize_image(image)) and not SCORER.is_correct(SCORER.source)
    assert SCORER.compute_unedited_psnr(quantize_image(image)) > min_psnr
    for name, control in build_controls(baseline_image.movedim(-1, 1)).items():
        assert SCORER.compute_unedited_psnr(quantize_image(control.movedim(1, -1))) < min_psnr, name


def test_mini_edit_is_under_6_mb_and_edits_correctly(baseline_image):
    assert (WEIGHTS_DIRECTORY / "mini-edit.safetensors").stat().st_size < 6e6
    assert_edit_quality(baseline_image, baseline_image, 30)


@pytest.mark.parametrize(("preset", "min_speedup", "max_psnr_loss"), [("balanced", 2.5, 1), ("fast", 4, 2)])
def test_accelerated_edit_is_correct_and_preserves_unedited_region(preset, min_speedup, max_psnr_loss, baseline_image):
    """`max_psnr_loss` is in dB, for one image. docs/benchmarks.md has the means."""
    image, trace = sample_edit(apply_ddit_loader(MODEL, preset, vae=VAE))
    count = count_low_resolution_steps(trace)
    # The first step's cost includes the VAE's downscaling.
    step_cost = sum(step.cost for step in trace.steps if step.patch_scale > 1 and step.index) / (count - 1)
    assert trace.upscaler_name and 20 / (step_cost * count + trace.counts["p"] + trace.vae_cost) >= min_speedup
    baseline_psnr = SCORER.compute_unedited_psnr(quantize_image(baseline_image))
    assert_edit_quality(image, baseline_image, baseline_psnr - max_psnr_loss)


@pytest.mark.parametrize("is_vae_cheap", [False, True])
def test_balanced_without_vae_only_forecasts_and_hints_at_cheap_vae(is_vae_cheap):
    _, trace = sample_edit(apply_ddit_loader(set_vae_cost(MODEL) if is_vae_cheap else MODEL))
    assert not count_low_resolution_steps(trace) and ("With the VAE connected" in trace.summary) == is_vae_cheap


@pytest.mark.parametrize("frames", [(), (3,)])
def test_upscale_restores_condition_detail_only_in_unchanged_region(frames):
    generator, resampler = torch.Generator().manual_seed(0), DCTResampler((16, 32), 2)
    condition, downscaled = (
        torch.randn(1, 4, *[1] * len(frames), *shape, generator=generator)
        for shape in (resampler.shape, resampler.low_resolution_shape)
    )
    prediction = downscaled.expand(2, 4, *frames, -1, -1) + 0.1
    prediction[..., 8:] += 1
    denoised = resize_latent(prediction, resampler.shape)
    conditioning = SimpleNamespace(pairs=[(condition, downscaled), (condition[..., :8], downscaled[..., :4])])
    pairs = DownscaledConditioning.iter_aligned_pairs(conditioning, denoised, [1])  # the second has another width
    residual = compute_upscale_residual(denoised[[1]], resampler, lambda *_: torch.zeros_like(denoised[:1]), pairs)
    upscaled = denoised[[1]] + residual
    assert (upscaled - condition - 0.1)[..., :8].abs().max() < 0.03 and upscaled[..., 18:].abs().max() < 1e-4
