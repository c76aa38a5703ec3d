"""Graphs that DDiT cannot accelerate correctly run as the baseline or at full resolution, and report the reason."""

import comfy.model_sampling
import comfy.supported_models as models
import pytest
import torch
from comfy.nested_tensor import NestedTensor

from ddit_core.cli.loading import create_random_model
from ddit_core.sampling.denoiser import get_adapter

from .graphs import (
    Graph,
    apply_ddit_loader,
    build_mini_flux_graph,
    count_low_resolution_steps,
    execute_node,
    generate_noise,
    load_mini,
    relax_resolution_limits,
    set_cond_values,
    set_vae_cost,
)
from .tiny_models import H3_CONFIG, HUNYUAN_CONFIG, PACKED_MODELS, VIDEO_SHAPE, build_random_prompt, build_tiny_graph

H3_SHAPES = PACKED_MODELS["MiniMaxH3"][1]
FLUX3 = {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1, "flow_map": True}
PAN2_CONFIG = {"dim": 128, "num_heads": 1, "num_layers": 1, "num_refiner_layers": 1, "text_dim": 32}
HUNYUAN_IMAGE_CONFIG = HUNYUAN_CONFIG | {
    "in_channels": 64, "out_channels": 64, "patch_size": [1, 1], "axes_dim": [16, 16], "vec_in_dim": None,
}  # fmt: skip
WHOLE_STEP_MODELS = {
    "MiniMaxH3": (H3_CONFIG | {"pdd_steps": 32}, H3_SHAPES, 32),
    "MiniMaxH3Image": (
        H3_CONFIG | {"pdd_steps": 6, "pdd_sigmas": [1, 0.95, 0.9, 0.8, 0.6, 0.3, 0]},
        [(1, 24, 1, 8, 8)],
        32,
    ),
    "Flux3": (FLUX3, None, 20480),
    "HunyuanVideo": (HUNYUAN_CONFIG | {"meanflow": True}, [VIDEO_SHAPE], 32),
    "HunyuanImage21": (HUNYUAN_IMAGE_CONFIG | {"meanflow": True}, None, 32),
    "PAN2": (PAN2_CONFIG | {"pdd_sigmas": [1, 0.95, 0.9, 0.8, 0.6, 0.3, 0]}, [(1, 48, 2, 8, 8)], 32),
}


@torch.inference_mode()
def build_model(class_name, config):
    if not hasattr(models, class_name):
        pytest.skip(f"this ComfyUI has no {class_name}")
    return relax_resolution_limits(create_random_model(getattr(models, class_name)(dict(config)), torch.float32))


def assert_runs_as_baseline(model, preset, inputs, reason, **loader_inputs):
    latent, trace = execute_node("DDiTSampler", model=apply_ddit_loader(model, preset, **loader_inputs), **inputs)
    (baseline,) = execute_node("KSampler", model=model, **inputs)
    assert all(map(torch.equal, latent["samples"].unbind(), baseline["samples"].unbind()))
    assert trace.headline == "Ran as stock" and reason in trace.summary


@pytest.mark.parametrize("preset", ["balanced", "fast"])
@pytest.mark.parametrize("class_name", WHOLE_STEP_MODELS)
def test_whole_step_model_runs_as_baseline(class_name, preset):
    config, shapes, text_width = WHOLE_STEP_MODELS[class_name]
    model = build_model(class_name, config)
    streams = [torch.zeros(shape) for shape in shapes or [(1, model.model.latent_format.latent_channels, 8, 8)]]
    prompt = [[generate_noise(1, 6, text_width), {"pooled_output": generate_noise(1, 32)}]]
    inputs = Graph(model, prompt, prompt, (), steps=8).build_inputs(
        NestedTensor(streams) if streams[1:] else streams[0]
    )
    assert_runs_as_baseline(model, preset, inputs, "predicts each whole step")


def test_pdd_lora_makes_a_whole_step_model():
    model = build_model("MiniMaxH3", H3_CONFIG)
    inputs = Graph(model, build_random_prompt(1), build_random_prompt(2), (), steps=8).build_inputs(
        NestedTensor(list(map(torch.zeros, H3_SHAPES)))
    )
    assert execute_node("DDiTSampler", model=model, **inputs)[1].counts["forecast"]
    heads = {key: value for key, value in model.model_state_dict().items() if "o_out." in key}
    model = model.clone()
    model.add_patches({key: ("set", (torch.cat([value] * 8),)) for key, value in heads.items()})
    assert_runs_as_baseline(model, "fast", inputs, "predicts each whole step")


class ThirdPartyFlow(comfy.model_sampling.CONST):
    def noise_scaling(self, sigma, noise, latent_image, max_denoise=False):
        return 0.5 * noise + latent_image


@pytest.mark.parametrize("name", ["IMG_TO_IMG_VELOCITY", "CONST_NOISY_LATENT", "ThirdPartyFlow"])
def test_sampling_type_outside_the_allowlist_runs_as_baseline(name):
    sampling_type = ThirdPartyFlow if name == "ThirdPartyFlow" else getattr(comfy.model_sampling, name, None)
    if sampling_type is None:
        pytest.skip(f"this ComfyUI has no {name}")
    graph = build_tiny_graph("FLUX.1 dev")
    sampling = type("Sampling", (comfy.model_sampling.ModelSamplingDiscreteFlow, sampling_type), {})()
    sampling.noise_scale = 0.7
    graph.model.add_object_patch("model_sampling", sampling)
    assert_runs_as_baseline(
        graph.model, "fast", graph.build_inputs(generate_noise(*graph.shape), steps=12), "starts from a"
    )


def test_token_indices_disable_low_resolution_before_any_model_call():
    graph, shapes = build_tiny_graph("FLUX.1 dev"), []
    if not hasattr(graph.model.model.diffusion_model, "preprocess_token_masks"):
        pytest.skip("this ComfyUI has no UltraTex")
    graph.model.add_wrapper_with_key(
        "diffusion_model", "record", lambda run, x, *args, **kwargs: shapes.append(x.shape) or run(x, *args, **kwargs)
    )
    positive = set_cond_values(
        graph.positive,
        reference_latents=[generate_noise(*graph.shape)],
        view_grid=[(0, 0)],
        background_latent=generate_noise(*graph.shape),
        token_masks={"target": torch.ones(1, 128, 192), "refs": [None]},
    )
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "fast"), positive=positive, cfg=1)
    assert set(shapes) == {graph.shape} and trace.counts["forecast"] and "token_keep" in trace.summary


def test_vae_that_costs_more_than_it_saves_is_not_used():
    graph = build_mini_flux_graph(512, steps=4)
    latent, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "fast", vae=load_mini("mini-flux")[2]))
    assert not trace.upscaler_name and trace.speedup > 1.2
    assert torch.equal(latent, graph.sample_with_ksampler(apply_ddit_loader(graph.model, "fast")))


def test_speedup_under_five_percent_runs_as_baseline():
    graph = build_mini_flux_graph(64, steps=25)
    assert_runs_as_baseline(graph.model, "balanced", graph.build_inputs(), "gain would be under 5%", budget=24)


@pytest.mark.parametrize(
    ("preset", "steps", "schedule"),
    [("draft", 50, {}), ("fast", 4, {}), ("faithful", 50, {}), ("fast", 50, {"mode": "manual", "manual": "4x2p, 1xp"})],
)
def test_no_vae_hint_where_the_vae_would_be_no_faster(preset, steps, schedule):
    graph = build_mini_flux_graph(64, steps=steps)
    model = apply_ddit_loader(set_vae_cost(graph.model, 2.1), preset, **schedule)  # the mini VAE's measured cost
    assert "VAE connected" not in graph.sample_with_trace(model)[1].summary


def test_mini_gets_no_vae_hint():
    graph = build_mini_flux_graph(64)
    mini_trace, control_trace = (
        graph.sample_with_trace(apply_ddit_loader(model, "draft"))[1]
        for model in (graph.model, set_vae_cost(graph.model))
    )
    assert control_trace.hint and not mini_trace.hint


def test_vae_hint_states_the_speedup_that_the_vae_gives():
    graph = build_tiny_graph("FLUX.1 dev")
    with_vae, without_vae = (
        graph.sample_with_trace(apply_ddit_loader(graph.model, "draft", vae=vae))[1]
        for vae in (load_mini("mini-flux")[2], None)
    )
    assert without_vae.summary.endswith(f"would last longer, at about {with_vae.speedup:.1f}x.")
    assert with_vae.speedup > 1.1 * without_vae.speedup and "VAE connected" not in with_vae.summary


def test_manual_schedule_reports_a_patch_scale_that_the_adapter_lacks():
    graph = build_mini_flux_graph(64, steps=20)
    model = apply_ddit_loader(graph.model, adapter="mini-flux.safetensors", mode="manual", manual="4x4p, 12x2p, 4xp")
    assert graph.sample_with_trace(model)[1].counts["4p"]
    del get_adapter(model).config.min_sigmas[4]
    _, trace = graph.sample_with_trace(model)
    assert trace.upscaler_name and not trace.counts["4p"] and "the adapter lacks a size" in trace.summary


@pytest.mark.parametrize("baseline_fails", [False, True])
def test_run_that_ends_with_nan_is_repeated_as_baseline(baseline_fails):
    def inject_nan(run, x, *args, **kwargs):
        return run(x, *args, **kwargs) * (torch.nan if baseline_fails or x.shape[-1] < graph.shape[-1] else 1)

    graph = build_tiny_graph("FLUX.1 dev")
    assert count_low_resolution_steps(graph.sample_with_trace()[1])
    graph.model.add_wrapper_with_key("diffusion_model", "overflow", inject_nan)
    latent, trace = execute_node("DDiTSampler", model=graph.model, **graph.build_inputs())
    assert trace.summary.startswith("DDiT: Ran as stock. The accelerated run ended with NaN")
    assert ("so did stock" in trace.summary) == baseline_fails
    assert baseline_fails or torch.equal(latent["samples"], graph.sample_with_ksampler())
