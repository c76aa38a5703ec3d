"""Models without a family of their own, and guiders with several models."""

import comfy.model_base
import comfy.samplers
import comfy.supported_models as models
import nodes
import pytest
import torch

from ddit_core.demo.models import load_model
from ddit_core.models.base import FAMILY_ATTACHMENT, get_model_family
from ddit_core.sampling.denoiser import get_adapter

from .base_models import apply_random_lora
from .graphs import (
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    capture_inputs,
    count_low_resolution_steps,
    execute_node,
    generate_noise,
    get_simple_sigmas,
    relax_resolution_limits,
    sample_advanced,
    set_cond_values,
    stub_diffusion_model,
)
from .tiny_models import (
    TINY_MODELS,
    VIDEO_SHAPE,
    WAN_CONFIG,
    build_flux_config,
    build_random_graph,
    build_tiny_graph,
    get_unpatched_graph,
)

needs_recent_comfyui = pytest.mark.skipif(not hasattr(models, "MiniMaxH3"), reason="this ComfyUI is too old")


def test_third_party_subclass_gets_forecasts_and_conservative_min_sigmas():
    model = load_model("mini-flux")
    model.remove_attachments(FAMILY_ATTACHMENT)
    flux_min_sigma = get_model_family(model).profile.compute_min_sigmas((128, 128))[2]
    model.model.__class__ = type("ThirdPartyFlux", (comfy.model_base.Flux,), {})
    graph = build_mini_flux_graph(1024, steps=50)
    _, trace = graph.sample_with_trace(stub_diffusion_model(model)[0])
    assert count_low_resolution_steps(trace) and trace.counts["forecast"]
    assert min(step.sigma for step in trace.steps if step.patch_scale > 1) > flux_min_sigma + 0.05


def test_input_without_a_mapper_disables_low_resolution():
    graph = build_tiny_graph("Wan Animate")
    positive = set_cond_values(graph.positive, pose_video_latent=generate_noise(1, 16, 2, *VIDEO_SHAPE[3:]))
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "fast"), positive=positive, cfg=1)
    assert trace.counts == {"p": 7, "forecast": 17} and "pose_latents cannot be downscaled" in trace.summary


def test_unknown_condition_layout_disables_low_resolution():
    graph = build_random_graph(models.Flux(build_flux_config(in_channels=49)), (1, 16, 64, 64))
    graph.model.model.concat_cond = lambda **_: generate_noise(1, 33, 64, 64)
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "fast"))
    assert trace.counts == {"p": 7, "forecast": 17} and "unknown layout" in trace.summary


@pytest.mark.parametrize("name", TINY_MODELS)
def test_patch_size_and_vae_ratio_match_comfyui(name):
    profile = get_model_family(get_unpatched_graph(name).model).profile
    expected = {"FLUX.2": (1, 2, 16), "Wan 2.2 5B": (2, 1, 16)}.get(name, (2, 1, 8))
    assert (profile.patch_size, profile.pack_size, profile.spatial_downscale_ratio) == expected


def test_vae_ratio_is_not_inferred_from_the_channel_count():
    config = {"cross_attention_dim": 32, "attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 1}
    family = get_model_family(build_random_graph(models.LTXV(config | {"caption_channels": 32}), ()).model)
    assert family.get_latent_size(768, 512, 97) == (1, 128, 13, 16, 24) and family.profile.patch_size == 1


@pytest.mark.parametrize(
    ("name", "size", "preset", "low_resolution_shape"),
    [
        ("Wan 2.2 5B", (1280, 704), "balanced", (22, 40)),
        ("Wan T2V", (1280, 720), "balanced", (46, 80)),
        ("Wan T2V", (832, 480), "balanced", None),
        ("Wan T2V", (832, 480), "fast", (30, 52)),
    ],
)
def test_balanced_keeps_video_at_or_above_352_px(name, size, preset, low_resolution_shape):
    graph = get_unpatched_graph(name)
    model, shapes = stub_diffusion_model(apply_ddit_loader(graph.model, preset))
    latent = torch.zeros(get_model_family(model).get_latent_size(*size, 5))
    _, trace = graph.sample_with_trace(model, latent=latent, steps=30, cfg=1)
    assert shapes[0][-2:] == (low_resolution_shape or latent.shape[-2:]) and trace.speedup > 2.7
    assert low_resolution_shape or "under 352 px" in trace.summary


@needs_recent_comfyui
def test_image_to_image_flow_runs_as_baseline():
    graph = build_random_graph(models.WAN21_FlowRVS(WAN_CONFIG | {"model_type": "flow_rvs"}), VIDEO_SHAPE)
    latent, trace = graph.sample_with_trace(latent=generate_noise(*VIDEO_SHAPE))
    assert torch.equal(latent, graph.sample_with_ksampler(latent=generate_noise(*VIDEO_SHAPE)))
    assert "starts from an image" in trace.summary


@needs_recent_comfyui
def test_autoregressive_sampler_runs_as_baseline():
    graph = build_random_graph(models.WAN21_CausalAR_T2V(dict(WAN_CONFIG)), VIDEO_SHAPE)
    sigmas = get_simple_sigmas(graph.model, 12)
    sampler = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": 3})
    (latent, trace), (baseline, _) = (
        sample_advanced(graph, apply_ddit_loader(graph.model, preset), sigmas, sampler=sampler)
        for preset in ("balanced", "off")
    )
    assert torch.equal(latent, baseline) and "a few frames at a time" in trace.summary


@pytest.mark.skipif("DualModelGuider" not in nodes.NODE_CLASS_MAPPINGS, reason="this ComfyUI has no DualModelGuider")
def test_second_model_of_a_guider_runs_at_low_resolution():
    graph = build_mini_flux_graph(64)
    negative_model = apply_random_lora(relax_resolution_limits(load_model("mini-flux")))
    model = apply_manual_schedule(graph.model, "1x2p", "mini-flux.safetensors")
    inputs = {"positive": graph.positive, "negative": graph.negative, "cfg": 2}
    guider = execute_node("DualModelGuider", model=model, model_negative=negative_model, **inputs)[0]
    with capture_inputs(negative_model.model.diffusion_model.img_in) as token_inputs:
        sample_advanced(graph, model, get_simple_sigmas(model, 2), guider=guider)
    assert [tokens.shape[1] for tokens in token_inputs] == [4, 4]


@needs_recent_comfyui
def test_adapter_is_copied_for_another_gpu():
    graph, base_model = build_mini_flux_graph(64, steps=2), relax_resolution_limits(load_model("mini-flux"))
    base_model.cached_patcher_init = load_model, ("mini-flux",)
    model = apply_manual_schedule(base_model, "1x2p", "mini-flux.safetensors")
    with torch.inference_mode():
        clone = model.deepclone_multigpu(torch.device("cpu"))
    assert get_adapter(model) is not get_adapter(clone)
    assert torch.equal(graph.sample_with_ksampler(clone), graph.sample_with_ksampler(model))
