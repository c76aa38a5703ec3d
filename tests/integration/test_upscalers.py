"""The late switch: upscaling through the VAE, and with an adapter's latent upscaler."""

import copy

import comfy.latent_formats
import comfy.ldm.wan.vae
import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from safetensors.torch import load_file
from torch.nn.functional import avg_pool2d

from ddit_core import cli
from ddit_core.adapter.latent_upscaler import flatten_frames
from ddit_core.demo import ADAPTERS_DIRECTORY
from ddit_core.models.base import get_model_family
from ddit_core.ops.resize import build_low_pass_matrix, resize_latent
from ddit_core.sampling.denoiser import get_adapter
from ddit_core.sampling.vae import validate_vae

from .base_models import apply_random_lora
from .graphs import (
    apply_ddit_loader,
    build_batched_graph,
    build_mini_flux_graph,
    build_mini_wan_graph,
    capture_inputs,
    compute_gradient_rms,
    compute_normalized_mse,
    execute_node,
    generate_noise,
    load_mini,
    record_model_calls,
    set_vae_cost,
)
from .quality import assert_similar, assert_statistic_matches
from .test_training import run_trainer
from .tiny_models import build_tiny_graph, get_unpatched_graph
from .vaes import MINI_VAE, PackedVAE, PreviewVAE, build_decoder_only_vae, resize_with_vae

ADAPTER = "mini-flux.safetensors"
ENCODER, DECODER = MINI_VAE.first_stage_model.taesd_encoder, MINI_VAE.first_stage_model.taesd_decoder


def sample_with_vae_upscale(graph, model, vae=MINI_VAE, region=..., **overrides):
    """Return the latent and the trace, after asserting that `region` is closer to the VAE's upscale than the DCT's."""
    network, encoded = vae.first_stage_model, []
    hook = network.taesd_encoder.register_forward_hook(lambda *call: encoded.append(call[2]))
    with hook, capture_inputs(network.taesd_decoder) as decoder_inputs:
        latent, trace = graph.sample_with_trace(model, **overrides)
    if "mask" in overrides:  # the first round trip downscales the init latent
        del decoder_inputs[0], encoded[0]
    result, vae_result = flatten_frames(graph.model.model.process_latent_in(latent)), torch.cat(encoded)
    dct_result = resize_latent(torch.cat(decoder_inputs), latent.shape[-2:], build_low_pass_matrix)
    direction = (vae_result - dct_result)[region]
    assert ((result - dct_result)[region] * direction).sum() > 0.5 * direction.square().sum()
    # A blurred result would pass that projection.
    assert_statistic_matches(compute_gradient_rms, result[region], vae_result[region], 0.45)
    return latent, trace


def test_vae_upscale_keeps_sharpness_and_the_latent_upscaler_matches_it():
    graph = build_batched_graph(256, 2, cfg=3, steps=20)
    latent, trace = sample_with_vae_upscale(graph, apply_ddit_loader(graph.model, "draft", vae=MINI_VAE))
    assert "6 on large patches, 2 in full detail, 12 skipped." in trace.summary
    assert "Large patches were upscaled by the VAE" in trace.summary
    assert_statistic_matches(compute_gradient_rms, latent, graph.sample_with_ksampler(), 0.15)
    upscaler = get_adapter(apply_ddit_loader(graph.model, adapter=ADAPTER)).latent_upscaler
    source = graph.model.model.process_latent_in(graph.sample_with_ksampler(latent=torch.zeros(2, 16, 16, 16), steps=8))
    target = resize_with_vae(graph.model, MINI_VAE, source, (32, 32))
    dct_error = compute_normalized_mse(resize_latent(source, (32, 32), build_low_pass_matrix), target)
    with torch.inference_mode():
        assert_similar(upscaler(source, (32, 32)), target, 0.3 * dct_error)


def test_mini_trace_counts_the_vae_at_the_flux_cost_with_a_note():
    graph = build_mini_flux_graph(64, steps=50)
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "draft", vae=MINI_VAE))
    assert trace.cost == pytest.approx(6 * 0.29 + 0.3 + 2)
    assert "counts the VAE as beside a full-size model" in trace.summary


def test_latent_upscaler_is_preferred_to_the_vae_except_for_odd_shapes():
    graph, odd_latent = build_mini_flux_graph(64), torch.zeros(1, 16, 9, 14)
    model = apply_ddit_loader(graph.model, "draft", ADAPTER, vae=MINI_VAE)
    with capture_inputs(DECODER) as decoder_inputs:
        assert "latent upscaler" in graph.sample_with_trace(model)[1].upscaler_name and not decoder_inputs
    assert "adapter is not used, since the VAE upscales" in graph.sample_with_trace(model, latent=odd_latent)[1].summary
    latent, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "draft", ADAPTER), latent=odd_latent)
    assert "latent upscaler" in trace.upscaler_name and latent.shape == odd_latent.shape


def test_vae_upscale_is_independent_of_the_batch_and_the_global_rng():
    def reseed_rng(inputs):
        torch.seed()
        return inputs["denoised"]

    graph = build_mini_flux_graph(64)
    model = apply_ddit_loader(graph.model, "fast", vae=MINI_VAE)
    single = graph.sample_with_ksampler(model)
    assert compute_normalized_mse(graph.sample_with_ksampler(model, latent=torch.zeros(3, 16, 8, 8))[:1], single) < 1e-6
    model.set_model_sampler_post_cfg_function(reseed_rng)
    with ENCODER.register_forward_hook(lambda *call: call[2] + torch.randn(()) / 9):
        first, second = (graph.sample_with_ksampler(model) for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, single)


def test_each_clip_of_a_batch_is_upscaled():
    graph, vae = build_mini_wan_graph(128, 2, steps=30, cfg=2), load_mini("mini-wan")[2]
    clips, adapted_model = (
        torch.zeros(2, 16, 2, 16, 16),
        apply_ddit_loader(graph.model, "draft", "mini-wan.safetensors"),
    )
    vae_result, trace = sample_with_vae_upscale(
        graph, apply_ddit_loader(graph.model, "draft", vae=vae), vae, latent=clips
    )
    adapter_result, _ = graph.sample_with_trace(adapted_model, latent=clips)
    baseline = graph.sample_with_ksampler(latent=clips, steps=12, sampler_name="dpmpp_2m")
    assert trace.speedup > 4
    for latent in (adapter_result, vae_result):
        assert_statistic_matches(compute_gradient_rms, latent, baseline, 0.2)


@pytest.mark.parametrize(("name", "frame_count"), [("Wan T2V", 3), ("Qwen-Image", 1)])
def test_wan_vae_round_trip_keeps_the_frame_count(name, frame_count):
    config = {"dim": 96, "z_dim": 16, "temperal_downsample": [False, True, True]}
    weights = comfy.ldm.wan.vae.WanVAE(**config).state_dict()
    vae = comfy.sd.VAE({key: torch.full(tensor.shape, 1e-3) for key, tensor in weights.items()})
    upscaled = resize_with_vae(get_unpatched_graph(name).model, vae, generate_noise(2, 16, frame_count, 2, 2), (4, 5))
    assert upscaled.shape == (2, 16, frame_count, 4, 5) and upscaled.isfinite().all()


def test_flux2_packed_latent_is_upscaled():
    graph, vae = build_tiny_graph("FLUX.2"), PackedVAE()
    model = apply_ddit_loader(graph.model, "draft", vae=vae)
    with capture_inputs(vae.first_stage_model.taesd_encoder) as images:
        latent, trace = graph.sample_with_trace(model, latent=torch.zeros(1, 128, 7, 12))
    assert trace.upscaler_name and latent.shape == (1, 128, 7, 12) and images[0].shape[-2:] == (112, 192)


def test_pixel_space_upscale_has_no_cost():
    model, vae = get_unpatched_graph("Chroma").model.clone(), execute_node("VAELoader", vae_name="pixel_space")[0]
    model.model = copy.copy(model.model)
    model.model.latent_format = comfy.latent_formats.ChromaRadiance()
    ramp = torch.linspace(-0.5, 0.5, 16).expand(1, 3, 16, 16)
    upscaled = resize_with_vae(model, validate_vae(model, vae), ramp, (32, 32))
    assert get_model_family(model).estimate_vae_cost(vae) == 0
    assert torch.allclose(avg_pool2d(upscaled, 2), ramp, atol=0.02)


def test_vae_cost_scales_with_the_weight_counts():
    family = get_model_family(get_unpatched_graph("FLUX.1 dev").model)
    weight_count = sum(weight.numel() for weight in family.diffusion_model.parameters() if weight.ndim == 2)
    assert family.estimate_vae_cost() * weight_count == pytest.approx(0.3 * 12e9)
    assert family.estimate_vae_cost(MINI_VAE) == pytest.approx(family.estimate_vae_cost() / 10)


def test_upscale_preserves_the_latent_outside_the_mask():
    graph, mask = build_mini_flux_graph(128, cfg=3), torch.zeros(1, 1, 128, 128)
    mask[..., 64:] = 1
    init_latent = graph.sample_with_ksampler(seed=5, steps=8)
    model, region = apply_ddit_loader(graph.model, "fast", vae=MINI_VAE), (..., slice(8, None))
    latent, trace = sample_with_vae_upscale(graph, model, region=region, latent=init_latent, mask=mask)
    assert trace.upscaler_name and torch.allclose(latent[..., :8], init_latent[..., :8], atol=1e-4)
    assert compute_normalized_mse(latent[region], init_latent[region]) > 0.1


@pytest.mark.parametrize("sampler", ["heun", "res_multistep", "euler_ancestral", "dpmpp_2m_sde", "er_sde", "sa_solver"])
def test_comfyui_sampler_supports_the_late_switch(sampler):
    graph = build_mini_flux_graph(128, cfg=3, steps=30)
    _, trace = sample_with_vae_upscale(
        graph, apply_ddit_loader(graph.model, "draft", vae=MINI_VAE), sampler_name=sampler
    )
    assert trace.upscaler_name and [step.index for step in trace.steps] == list(range(30))


def test_four_step_run_keeps_the_baseline_timesteps():
    graph = build_mini_flux_graph(64, steps=4)
    model, calls = record_model_calls(set_vae_cost(graph.model))  # at the mini's own cost, the VAE would not be used
    graph.sample_with_ksampler(model)
    graph.sample_with_ksampler(apply_ddit_loader(model, "draft", vae=MINI_VAE))
    timesteps = [round(float(call["t"][0]), 4) for call in calls]
    assert [call["x"].shape[-1] for call in calls[4:]] == [4, 4, 4, 8] and timesteps[4:] == timesteps[:4]


def test_few_step_run_upscales_its_last_prediction_without_extrapolation():
    graph, predictions = build_mini_flux_graph(64, steps=4), []
    model = apply_ddit_loader(set_vae_cost(graph.model), "fast", vae=MINI_VAE)
    model.set_model_sampler_post_cfg_function(lambda inputs: predictions.append(inputs["denoised"]) or predictions[-1])
    with capture_inputs(DECODER) as decoder_inputs:
        graph.sample_with_ksampler(model)
    assert (
        compute_normalized_mse(decoder_inputs[0], resize_latent(predictions[1], (4, 4), build_low_pass_matrix)) < 1e-6
    )


@pytest.mark.parametrize("failure_timestep", [1.1, 0.7])
def test_low_resolution_failure_upscales_the_last_prediction(failure_timestep):
    def raise_on_low_resolution(executor, x, timestep, *args, **kwargs):
        if x.shape[-1] < 16 and timestep[0] < failure_timestep:
            raise RuntimeError("sizes do not match")
        return executor(x, timestep, *args, **kwargs)

    graph, fails_mid_run = build_mini_flux_graph(128, cfg=3, steps=50), failure_timestep < 1
    model = apply_ddit_loader(graph.model, "draft", vae=MINI_VAE)
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "fail", raise_on_low_resolution)
    _, trace = sample_with_vae_upscale(graph, model) if fails_mid_run else graph.sample_with_trace(model)
    assert bool(trace.upscaler_name) == fails_mid_run
    assert ("Large patches end early" if fails_mid_run else "No large patches") in trace.summary


def test_model_reloads_with_patches_after_vae_offload(monkeypatch):
    graph, load_models, memory_requests = build_mini_flux_graph(64), comfy.model_management.load_models_gpu, []
    patched_model = execute_node("ModelSamplingSD3", model=apply_random_lora(graph.model), shift=2)[0]
    model = apply_ddit_loader(patched_model, "draft", vae=MINI_VAE)
    expected = graph.sample_with_ksampler(model)

    def load_on_small_device(patchers, **memory_request):
        if patchers == [MINI_VAE.patcher]:
            comfy.model_management.unload_all_models()
        else:
            memory_requests.append(memory_request)
        load_models(patchers, **memory_request)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_on_small_device)
    assert torch.equal(graph.sample_with_ksampler(model), expected)
    assert memory_requests == [memory_requests[0]] * 2


@pytest.mark.parametrize(
    ("build_vae", "message"),
    [
        (lambda: load_mini("mini-wan")[2], "another model"),
        (PackedVAE, r"another model.*\[128, 8, 8\]"),
        (lambda: PreviewVAE(comfy.latent_formats.SD3()), "those of SD3"),
        (build_decoder_only_vae, "cannot encode"),
        (lambda: comfy.sd.VAE({}), "cannot encode"),
    ],
    ids=["video", "packed", "same shape", "decoder only", "empty"],
)
def test_loader_rejects_an_incompatible_vae(build_vae, message):
    with pytest.raises(RuntimeError, match=message):
        apply_ddit_loader(build_mini_flux_graph().model, vae=build_vae())


def test_compatible_vae_passes_and_a_non_flow_model_skips_validation():
    graph = build_mini_flux_graph(64, steps=12)
    assert validate_vae(graph.model, PreviewVAE(comfy.latent_formats.Flux()))
    eps_model = execute_node("ModelSamplingDiscrete", model=graph.model, sampling="eps", zsnr=False)[0]
    latent = graph.sample_with_ksampler(apply_ddit_loader(eps_model, vae=build_decoder_only_vae()))
    assert torch.equal(latent, graph.sample_with_ksampler(eps_model))


def test_trainer_saves_a_latent_upscaler_that_beats_the_dct(adapter_directory):
    run_trainer(vae=MINI_VAE, lifter_steps=240, steps=1, width=128, height=128, floor_2p=0, cfg=1)
    graph = build_mini_flux_graph(64)
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "draft", "a.safetensors"))
    assert "latent upscaler" in trace.upscaler_name
    assert {key.partition(".")[0] for key in load_file(adapter_directory / "a.safetensors")} == {"2p", "lifter"}


def test_trainer_discards_an_undertrained_latent_upscaler(adapter_directory, caplog):
    run_trainer(vae=MINI_VAE, lifter_steps=1, steps=1)
    assert not any(key.startswith("lifter.") for key in load_file(adapter_directory / "a.safetensors"))
    assert "the latent upscaler was left out" in caplog.text


def test_train_command_replaces_only_the_latent_upscaler_in_a_copy(tmp_path):
    source_path = ADAPTERS_DIRECTORY / ADAPTER
    arguments = ["train", "--model=mini-flux", f"--lifter-for={source_path}", f"--folder={tmp_path}"]
    arguments += ["--lifter-steps=240", "--cfg=1", "--width=128", "--height=128"]
    cli.main(arguments)
    source, result = load_file(source_path), load_file(tmp_path / "my-adapter.safetensors")
    changed_keys = {key for key in source if not torch.equal(source[key], result[key])}
    assert changed_keys == {key for key in result if key.startswith("lifter")}
    with pytest.raises(SystemExit, match="already exists"):
        cli.main(arguments)
