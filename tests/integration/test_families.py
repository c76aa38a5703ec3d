"""Each model of docs/support.md: the minis for quality, and tiny random models for the rest."""

from functools import partial

import pytest
import torch
from torch.nn.functional import avg_pool2d, l1_loss, pixel_shuffle

from ddit_core.models.base import ModelFamily, get_model_family
from ddit_core.models.flux import FluxFamily

from .graphs import (
    FORECAST_ONLY_COUNTS,
    STRICT_NMSE_LIMIT,
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_wan_graph,
    compute_normalized_mse,
    count_low_resolution_steps,
    execute_node,
    generate_noise,
    get_planned_counts,
    get_simple_sigmas,
    load_mini,
    record_model_calls,
    sample_advanced,
    set_cond_values,
)
from .quality import assert_error_below, assert_similar, assert_statistic_matches
from .tiny_models import IMAGE_SHAPE, TINY_MODELS, VIDEO_SHAPE, build_tiny_graph, get_unpatched_graph

# test_packed.py and test_stock_fallback.py cover these.
EXEMPT_CLASS_NAMES = {"MiniMaxH3", "MiniMaxH3Image", "Flux3", "PAN2", "HunyuanImage21"}


def test_every_registered_model_class_has_a_tiny_model():
    tested_names = {type(get_unpatched_graph(name).model.model).__name__ for name in TINY_MODELS}
    assert {model_class.__name__ for model_class in ModelFamily.registry} - tested_names <= EXEMPT_CLASS_NAMES


@pytest.mark.parametrize("name", TINY_MODELS)
def test_model_supports_low_resolution_and_forecasts(name):
    graph = build_tiny_graph(name)
    model, calls = record_model_calls(apply_ddit_loader(graph.model, "fast"))
    latent, trace = graph.sample_with_trace(model)
    assert latent.shape == graph.shape and not trace.notes
    assert count_low_resolution_steps(trace) and trace.counts["forecast"]
    expected_widths = [graph.shape[-1] // step.patch_scale for step in trace.steps if not step.skip_kind]
    assert [call["x"].shape[-1] for call in calls] == expected_widths
    full_resolution_result = graph.sample_with_ksampler(apply_manual_schedule(graph.model, "1xp"), steps=2)
    assert torch.equal(full_resolution_result, graph.sample_with_ksampler(steps=2))


@pytest.mark.parametrize("name", ["FLUX.1 dev", "Wan T2V", "FLUX.2", "Z-Image", "SD3"])
def test_low_resolution_timestep_is_the_shifted_sigma_in_model_units(name):
    graph = build_tiny_graph(name)
    model, calls = record_model_calls(apply_manual_schedule(graph.model, "1x2p"))
    sample_advanced(graph, model, torch.tensor([0.9, 0.8]))
    multiplier = float(graph.model.model.model_sampling.timestep(torch.ones(())))
    assert float(calls[0]["t"][0]) == pytest.approx(multiplier * 0.9 / (2 - 0.9))


@pytest.mark.parametrize("name", ["Chroma", "FLUX.2", "Qwen-Image", "Lumina 2", "SD3", "HunyuanVideo", "Wan 2.2 5B"])
def test_model_without_a_measured_spectrum_has_conservative_min_sigmas(name):
    profile = get_model_family(get_unpatched_graph(name).model).profile
    side = 1024 // profile.spatial_downscale_ratio
    assert profile.compute_min_sigmas((side, side))[2] > FluxFamily.profile.compute_min_sigmas((128, 128))[2] + 0.03


CONDITIONS = {  # the model, and a function that builds the cond values from a generator of random tensors
    "Kontext": ("FLUX.1 dev", lambda randn: {"reference_latents": [randn(1, 16, 21, 13), randn(*IMAGE_SHAPE)]}),
    "Fill": (
        "FLUX.1 Fill",
        lambda randn: {"concat_latent_image": randn(*IMAGE_SHAPE), "concat_mask": randn(1, 1, 128, 192).sigmoid()},
    ),
    "Canny": ("FLUX.1 Canny", lambda randn: {"concat_latent_image": randn(*IMAGE_SHAPE)}),
    "FLUX.2 edit": ("FLUX.2", lambda randn: {"reference_latents": [randn(1, 128, 9, 7)]}),
    "Qwen edit": ("Qwen-Image", lambda randn: {"reference_latents": [randn(1, 16, 1, 12, 20)]}),
    "Wan I2V": (
        "Wan I2V",
        lambda randn: {"concat_latent_image": randn(*VIDEO_SHAPE), "concat_mask": randn(1, 1, 3, 16, 24).sigmoid()},
    ),
    "Wan 2.2 I2V": ("Wan 2.2 I2V", lambda randn: {"concat_latent_image": randn(*VIDEO_SHAPE)}),
    "Wan phantom": ("Wan T2V", lambda randn: {"time_dim_concat": randn(1, 16, 1, 16, 24)}),
    "VACE": (
        "Wan VACE",
        lambda randn: {"vace_frames": [randn(1, 32, 3, 16, 24)] * 2, "vace_mask": [randn(1, 64, 3, 16, 24)] * 2},
    ),
}


@pytest.mark.parametrize("case", CONDITIONS)
def test_image_condition_applies_at_low_resolution_which_balanced_avoids(case):
    name, build_values = CONDITIONS[case]
    graph = build_tiny_graph(name)

    def sample_with_condition(model, condition_seed=3, **overrides):
        positive = set_cond_values(graph.positive, **build_values(partial(generate_noise, seed=condition_seed)))
        return graph.sample_with_trace(model, positive=positive, cfg=1, **overrides)

    (first, trace), (second, _) = (
        sample_with_condition(apply_manual_schedule(graph.model, "1x4p, 1x2p"), seed, steps=2) for seed in (3, 4)
    )
    assert trace.counts == {"4p": 1, "2p": 1} and compute_normalized_mse(first, second) > 1e-7
    assert count_low_resolution_steps(sample_with_condition(apply_ddit_loader(graph.model, "fast"))[1])
    _, trace = sample_with_condition(graph.model)
    assert get_planned_counts(trace) == FORECAST_ONLY_COUNTS and "with this image condition" in trace.summary


def test_downscaled_conditions_and_fill_mask_keep_their_mean():
    graph, ramp = build_tiny_graph("FLUX.1 Fill"), torch.linspace(0, 1, 192).expand(1, 1, 128, -1)
    constant = torch.full(IMAGE_SHAPE, 3.0)
    positive = set_cond_values(graph.positive, concat_latent_image=constant, concat_mask=ramp)
    model, calls = record_model_calls(apply_manual_schedule(graph.model, "1x2p"))
    graph.sample_with_ksampler(model, positive=positive, cfg=1, steps=1)
    expected = graph.model.model.process_latent_in(torch.tensor(3.0))
    assert torch.allclose(calls[0]["x"][:, 16:32], expected, atol=1e-5)
    assert torch.allclose(pixel_shuffle(calls[0]["x"][:, 32:], 8), avg_pool2d(ramp, 2), atol=1e-5)
    positive = set_cond_values(graph.positive, reference_latents=[constant[..., :8]])
    model, calls = record_model_calls(apply_manual_schedule(build_tiny_graph("FLUX.1 dev").model, "1x2p"))
    graph.sample_with_ksampler(model, positive=positive, cfg=1, steps=1)
    (reference,) = calls[0]["ref_latents"]
    assert reference.shape == (1, 16, 8, 4) and torch.allclose(reference, expected, atol=1e-5)


def test_wan_5b_start_frame_has_no_noise_at_low_resolution():
    graph, mask = build_tiny_graph("Wan 2.2 5B"), torch.ones(1, 1, 3, 16, 24)
    mask[:, :, 0] = 0
    init_latent = torch.ones(graph.shape) * (1 - mask)
    model, calls = record_model_calls(apply_manual_schedule(graph.model, "1x2p"))
    _, trace = graph.sample_with_trace(model, latent=init_latent, mask=mask, cfg=1, steps=2)
    sigma, expected = trace.steps[1].sigma, graph.model.model.process_latent_in(init_latent)[:, :, 0, :8, :12]
    assert calls[1]["t"][0].tolist() == pytest.approx([0, *[1000 * sigma / (2 - sigma)] * 2])
    assert torch.allclose(calls[1]["x"][:, :, 0], expected, atol=1e-4)


def test_noise_free_masked_area_disables_low_resolution():
    graph, mask = build_tiny_graph("HunyuanVideo"), generate_noise(1, 1, *VIDEO_SHAPE[2:]).sigmoid().round()
    _, trace = graph.sample_with_trace(latent=generate_noise(*VIDEO_SHAPE), mask=mask)
    assert not count_low_resolution_steps(trace) and trace.counts["forecast"] and "without noise" in trace.summary


def test_redux_attention_mask_applies_at_low_resolution():
    graph = build_tiny_graph("FLUX.1 dev")
    prompt = [[torch.cat([graph.positive[0][0], generate_noise(1, 4, 32)], 1), graph.positive[0][1]]]

    def sample_with_bias(bias):
        mask = torch.zeros(1, 11, 11)
        mask[:, 10:, 6:10] = bias
        positive = set_cond_values(prompt, attention_mask=mask, attention_mask_img_shape=(1, 1))
        return graph.sample_with_trace(apply_manual_schedule(graph.model, "1x2p"), positive=positive, cfg=1, steps=2)

    (unmasked, _), (masked, trace) = map(sample_with_bias, (0, -9))
    assert trace.counts == {"2p": 2} and compute_normalized_mse(unmasked, masked) > 1e-6


def test_downscaled_attention_mask_keeps_its_regions():
    graph, mask = build_tiny_graph("FLUX.1 dev"), torch.zeros(1, 6 + 96, 6 + 96)
    mask[0, 6:, 0] = torch.where(torch.arange(96) % 12 < 4, -torch.inf, 0)  # masks text token 0 in the left third
    positive = set_cond_values(graph.positive, attention_mask=mask, attention_mask_img_shape=(8, 12))
    model, calls = record_model_calls(apply_manual_schedule(graph.model, "1x2p"))
    graph.sample_with_trace(model, positive=positive, cfg=1, steps=1)
    assert calls[0]["attention_mask"][0, 6:, 0].view(4, 6).isinf().tolist() == [[True] * 2 + [False] * 4] * 4


def test_wan_22_experts_split_the_budget_and_respect_the_expert_boundary():
    graph = build_tiny_graph("Wan T2V")
    sigmas = get_simple_sigmas(graph.model, 40)
    high_noise_model, calls = record_model_calls(apply_ddit_loader(graph.model))
    intermediate, first_trace = sample_advanced(graph, high_noise_model, sigmas[:22])
    _, second_trace = sample_advanced(graph, graph.model, sigmas[21:], intermediate)
    assert count_low_resolution_steps(first_trace) and not count_low_resolution_steps(second_trace)
    assert first_trace.cost + second_trace.cost <= 11
    assert min(float(call["t"][0]) for call in calls) >= 875


def test_mini_wan_is_close_to_baseline():
    graph, vae = build_mini_wan_graph(frames=3, steps=30, cfg=2), load_mini("mini-wan")[2]
    latent, trace = graph.sample_with_trace()
    baseline, normalize = graph.sample_with_ksampler(), graph.model.model.process_latent_in
    assert count_low_resolution_steps(trace) and trace.speedup > 2.7
    one_step = normalize(graph.sample_with_ksampler(steps=1))
    assert_similar(normalize(latent), normalize(baseline), STRICT_NMSE_LIMIT, one_step=one_step)

    def decode_latent(samples):
        return execute_node("VAEDecode", vae=vae, samples={"samples": samples})[0].movedim(-1, 1)

    def compute_flicker(clip):
        return clip.diff(dim=0).abs().median()  # the median pixel is in the background

    def compute_vertical_gradient(clip):
        return clip.diff(dim=-2).abs().mean()

    def compute_horizontal_gradient(clip):
        return clip.diff(dim=-1).abs().mean()

    frames, baseline_frames = decode_latent(latent), decode_latent(baseline)
    assert frames.shape == (3, 3, 256, 256)
    flickering = baseline_frames + torch.tensor([0, 2 / 255, 0]).view(3, 1, 1, 1)
    assert compute_flicker(frames) < compute_flicker(baseline_frames) + 0.5 / 255 < compute_flicker(flickering)
    half_scale = baseline_frames[..., ::2, ::2].repeat(1, 1, 2, 2)
    for compute_gradient in (compute_vertical_gradient, compute_horizontal_gradient):
        assert_statistic_matches(compute_gradient, frames, baseline_frames, 0.1, half_scale=half_scale)
    encoded = execute_node("VAEEncode", vae=vae, pixels=frames.movedim(1, -1).repeat_interleave(4, 0)[:9])[0]
    assert_error_below(l1_loss, decode_latent(encoded["samples"]), frames, 0.03)
