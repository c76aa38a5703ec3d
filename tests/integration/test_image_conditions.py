"""References, start frames and init latents at low resolution."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import avg_pool2d

from ddit_core.adapter.latent_upscaler import flatten_frames
from ddit_core.ops.resize import build_low_pass_matrix, resize_latent

from .graphs import (
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    capture_inputs,
    compute_normalized_mse,
    count_low_resolution_steps,
    generate_noise,
    get_simple_sigmas,
    record_model_calls,
    sample_advanced,
    set_cond_values,
)
from .quality import assert_error_below
from .tiny_models import IMAGE_SHAPE, VIDEO_SHAPE, build_tiny_graph
from .vaes import (
    MINI_VAE,
    PackedVAE,
    VideoVAE,
    VideoVAE16x,
    assert_downscaled_by_vae,
    encode_test_pattern,
    resize_with_vae,
)

VIDEO_VAE = VideoVAE()


def test_vae_downscale_matches_the_latent_of_the_downscaled_image():
    model, latent = build_mini_flux_graph().model, encode_test_pattern((1, 16, 16, 24))
    with torch.inference_mode():
        expected = MINI_VAE.encode(avg_pool2d(MINI_VAE.decode(latent).movedim(-1, 1), 2).movedim(1, -1))
    latent, expected = map(model.model.process_latent_in, (latent, expected))
    vae_error = compute_normalized_mse(resize_with_vae(model, MINI_VAE, latent, (8, 12)), expected)
    assert vae_error < 0.1 * compute_normalized_mse(resize_latent(latent, (8, 12), build_low_pass_matrix), expected)


def get_reference(call):
    return call["ref_latents"][0]


CONDITIONS = {  # the model, its VAE, the condition's shape and key, and a function that finds it in a model call
    "Kontext": ("FLUX.1 dev", MINI_VAE, (1, 16, 21, 13), "reference_latents", get_reference),
    "FLUX.2": ("FLUX.2", PackedVAE(), (1, 128, 9, 7), "reference_latents", get_reference),
    "Qwen": ("Qwen-Image", VIDEO_VAE, (1, 16, 1, 12, 20), "reference_latents", get_reference),
    "Fill": ("FLUX.1 Fill", MINI_VAE, IMAGE_SHAPE, "concat_latent_image", lambda call: call["x"][:, 16:32]),
    "Wan I2V": ("Wan I2V", VIDEO_VAE, VIDEO_SHAPE, "concat_latent_image", lambda call: call["x"][:, 20:]),
}


@pytest.mark.parametrize("case", CONDITIONS)
def test_condition_is_downscaled_by_the_vae_for_low_resolution_steps_only(case):
    name, vae, shape, key, get_condition = CONDITIONS[case]
    graph, condition = build_tiny_graph(name), encode_test_pattern(shape, vae)
    values = {key: [condition] if key == "reference_latents" else condition}
    positive, negative = (set_cond_values(prompt, **values) for prompt in (graph.positive, graph.negative))
    model, calls = record_model_calls(apply_ddit_loader(graph.model, "fast", vae=vae))
    with capture_inputs(vae.first_stage_model.taesd_decoder) as decoder_inputs:
        _, trace = graph.sample_with_trace(model, positive=positive, negative=negative)
    assert trace.upscaler_name and not trace.notes and len(decoder_inputs) == 2  # one downscale and one upscale
    assert_downscaled_by_vae(get_condition(calls[0])[:1], condition, graph.model, vae)
    assert torch.allclose(get_condition(calls[-1])[:1], graph.model.model.process_latent_in(condition), atol=1e-5)


def test_partial_run_downscales_its_start_frame_by_the_vae():
    graph, condition = build_tiny_graph("Wan 2.2 I2V"), encode_test_pattern(VIDEO_SHAPE, VIDEO_VAE)
    model, calls = record_model_calls(apply_ddit_loader(graph.model, "fast", vae=VIDEO_VAE))
    positive = set_cond_values(graph.positive, concat_latent_image=condition)
    _, trace = sample_advanced(replace(graph, positive=positive, cfg=1), model, get_simple_sigmas(model, 40)[:21])
    assert count_low_resolution_steps(trace) and trace.vae_cost and not trace.upscaler_name and trace.cost <= 4.01
    model_input = next(call["x"] for call in calls if call["x"].shape[-1] == 12)
    assert_downscaled_by_vae(model_input[:, 20:], condition, graph.model, VIDEO_VAE)


def test_wan_mask_between_latents_is_area_downscaled():
    graph, mask = build_tiny_graph("Wan I2V"), (generate_noise(1, 4, *VIDEO_SHAPE[2:]) > 0).float()
    values = {"concat_latent_image": generate_noise(*VIDEO_SHAPE), "concat_mask": mask, "concat_mask_index": 16}
    model, calls = record_model_calls(apply_manual_schedule(graph.model, "1x2p"))
    graph.sample_with_ksampler(model, positive=set_cond_values(graph.positive, **values), cfg=1, steps=1)
    assert torch.allclose(flatten_frames(calls[0]["x"][:, 32:]), avg_pool2d(flatten_frames(1 - mask), 2), atol=1e-5)


def test_reference_lowers_relative_costs_and_both_vae_round_trips_are_counted():
    graph = build_mini_flux_graph(128, steps=20)
    positive = set_cond_values(graph.positive, reference_latents=[encode_test_pattern(graph.shape)])
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "fast", vae=MINI_VAE), positive=positive)
    assert trace.steps[1].cost == pytest.approx(0.224, abs=1e-3)
    assert trace.vae_cost == pytest.approx(0.3 * (1 + 1.6) / 2**1.2)
    assert trace.cost == pytest.approx(trace.counts["2p"] * 0.224 + trace.counts["p"] + trace.vae_cost, abs=0.01)


def test_late_switch_with_a_reference_requires_the_vae():
    graph = build_mini_flux_graph(128, steps=30)
    positive = set_cond_values(graph.positive, reference_latents=[encode_test_pattern(graph.shape)])
    model = apply_ddit_loader(graph.model, "fast", "mini-flux.safetensors")
    _, trace = graph.sample_with_trace(model, positive=positive)
    assert not trace.upscaler_name and "only the VAE can downscale" in trace.summary


def test_init_latent_outside_the_mask_is_downscaled_by_the_vae():
    graph, mask = build_mini_flux_graph(128), torch.zeros(1, 1, 128, 128)
    mask[..., 112:] = 1
    init_latent, schedule = encode_test_pattern(graph.shape), {"mode": "manual", "manual": "2x2p, 1xp", "budget": 0}
    (model, calls), (control_model, control_calls) = (
        record_model_calls(apply_ddit_loader(graph.model, vae=MINI_VAE, **schedule)) for _ in range(2)
    )
    latent, trace = graph.sample_with_trace(model, latent=init_latent, mask=mask)
    graph.sample_with_trace(control_model, mask=mask)  # the same noise over an empty latent
    recovered = (calls[15]["x"] - control_calls[15]["x"]) / (1 - float(calls[15]["t"]))
    scaled_latent = graph.model.model.process_latent_in(init_latent)
    expected = resize_with_vae(graph.model, MINI_VAE, scaled_latent, (8, 8))
    dct_result = resize_latent(scaled_latent, (8, 8), build_low_pass_matrix)
    assert_error_below(compute_normalized_mse, recovered[..., :4], expected[..., :4], 0.01, dct=dct_result[..., :4])
    assert trace.upscaler_name and torch.allclose(latent[..., :14], init_latent[..., :14], atol=1e-4)


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_high_denoise_img2img_is_downscaled_and_upscaled_by_the_vae(sampler):
    graph = build_mini_flux_graph(128, steps=40, cfg=3)
    init_latent = encode_test_pattern(graph.shape)
    (model, calls), (control_model, control_calls) = (
        record_model_calls(apply_ddit_loader(graph.model, "fast", vae=MINI_VAE)) for _ in range(2)
    )
    _, trace = graph.sample_with_trace(model, latent=init_latent, denoise=0.9, sampler_name=sampler)
    graph.sample_with_trace(apply_manual_schedule(control_model, "1x2p"), denoise=0.9, sampler_name=sampler)
    assert trace.upscaler_name
    recovered = (calls[0]["x"] - control_calls[0]["x"])[:1] / (1 - float(calls[0]["t"][0]))
    assert_downscaled_by_vae(recovered, init_latent, graph.model)
    assert not graph.sample_with_trace(model, latent=init_latent, denoise=0.5)[1].upscaler_name


def test_wan_5b_start_frame_is_downscaled_by_the_vae_and_preserved():
    graph, vae, mask = build_tiny_graph("Wan 2.2 5B"), VideoVAE16x(48), torch.ones(1, 1, 3, 16, 24)
    mask[:, :, 0] = 0
    init_latent = encode_test_pattern(graph.shape, vae)
    model, calls = record_model_calls(apply_ddit_loader(graph.model, "fast", vae=vae))
    latent, trace = graph.sample_with_trace(model, latent=init_latent, mask=mask, cfg=1)
    assert trace.upscaler_name and torch.allclose(latent[:, :, 0], init_latent[:, :, 0], atol=1e-4)
    assert_downscaled_by_vae(calls[1]["x"][:, :, :1], init_latent[:, :, :1], graph.model, vae)
