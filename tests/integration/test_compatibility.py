"""Other nodes in the same graph, before and after DDiT Loader."""

from functools import cache, partial

import comfy.ldm.wan
import comfy.model_management
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from ddit_core.sampling.denoiser import get_adapter

from .base_models import BASE_MODEL_LOADERS, apply_random_lora, get_weight_bytes, load_base_model, load_node_pack
from .graphs import (
    CHANGE_REASON,
    FORECAST_ONLY_COUNTS,
    LOOSE_NMSE_LIMIT,
    STRICT_NMSE_LIMIT,
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    capture_inputs,
    compute_normalized_mse,
    count_low_resolution_steps,
    execute_node,
    generate_noise,
    get_planned_counts,
)
from .quality import assert_similar
from .test_adapters import save_random_adapter
from .tiny_models import build_controlnet, build_tiny_graph
from .vaes import MINI_VAE

ADAPTER = "mini-flux.safetensors"
parametrize_order = pytest.mark.parametrize("loader_first", [False, True])
parametrize_adapter = pytest.mark.parametrize("adapter", ["built-in", ADAPTER])


def apply_in_order(model, apply_loader, apply_node, loader_first):
    return apply_node(apply_loader(model)) if loader_first else apply_loader(apply_node(model))


def apply_block_patch(model, transform=lambda tokens: tokens + 0.3 * tokens.mean(1, keepdim=True)):
    """Return a clone of `model` that applies `transform` to the image tokens after one block, as PuLID does."""

    def patch_block(inputs, extra):
        outputs = extra["original_block"](inputs)
        return outputs | {"img": transform(outputs["img"])}

    model = model.clone()
    model.set_model_patch_replace(patch_block, "dit", "double_block", 1)
    return model


def apply_scale_rope(model):
    shifts = dict.fromkeys(("shift_x", "shift_y", "shift_t"), 0)
    return execute_node("ScaleROPE", model=model, scale_x=2, scale_y=1, scale_t=1, **shifts)[0]


@parametrize_order
@parametrize_adapter
@pytest.mark.parametrize("apply_patch", [apply_random_lora, apply_block_patch, apply_scale_rope])
def test_model_patch_applies_at_low_resolution(apply_patch, adapter, loader_first):
    graph = build_mini_flux_graph(128, steps=2)
    apply_loader = partial(apply_manual_schedule, text="1x4p, 1x2p", adapter=adapter)
    latent, trace = graph.sample_with_trace(apply_in_order(graph.model, apply_loader, apply_patch, loader_first))
    assert trace.counts == {"4p": 1, "2p": 1}
    assert compute_normalized_mse(latent, graph.sample_with_ksampler(apply_loader(graph.model))) > 1e-6


def test_patch_with_a_fixed_token_count_falls_back_to_forecasts():
    graph = build_mini_flux_graph(128)
    model = apply_block_patch(graph.model, lambda tokens: tokens + 0.1 * generate_noise(1, 64, 256))
    latent, trace = graph.sample_with_trace(model)
    assert get_planned_counts(trace) == FORECAST_ONLY_COUNTS and "does not fit" in trace.summary
    assert torch.equal(latent, graph.sample_with_ksampler(apply_ddit_loader(model, budget=11, floor_2p=1, floor_4p=1)))


def test_full_resolution_error_propagates():
    graph = build_mini_flux_graph(64)
    with pytest.raises(RuntimeError, match="size of tensor"):
        graph.sample_with_trace(apply_block_patch(graph.model, lambda tokens: tokens + torch.ones(7)))


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_out_of_memory_error_at_low_resolution_propagates(error):
    def raise_on_low_resolution(tokens):
        if tokens.shape[1] < 16:
            raise error
        return tokens

    graph = build_mini_flux_graph(64)
    with pytest.raises(RuntimeError, match="memory"):
        graph.sample_with_trace(apply_block_patch(graph.model, raise_on_low_resolution))


def test_internal_error_propagates():
    graph = build_mini_flux_graph(64)
    model = apply_ddit_loader(graph.model, adapter=ADAPTER)
    get_adapter(model).scale_layers[2].size_vector = torch.nn.Parameter(torch.zeros(7))
    with pytest.raises(RuntimeError, match="size of tensor"):
        graph.sample_with_trace(model)


def test_frames_that_a_wrapper_writes_into_x_reach_the_model_unchanged():
    graph, frames = build_tiny_graph("Wan T2V"), generate_noise(1, 16, 1, 16, 24)

    def write_frames(executor, x, *args, **kwargs):
        x[:, :, :1] = frames
        return executor(x, *args, **kwargs)

    model = graph.model.clone()
    if multitalk := getattr(comfy.ldm.wan, "model_multitalk", None):  # not in ComfyUI 0.3.75
        model.add_wrapper_with_key("outer_sample", "talk", multitalk.InfiniteTalkOuterSampleWrapper(frames, None))
        frames = model.model.process_latent_in(frames)
    else:
        model.add_wrapper_with_key("apply_model", "talk", write_frames)
    with capture_inputs(graph.model.model.diffusion_model.patch_embedding) as model_inputs:
        _, trace = graph.sample_with_trace(apply_ddit_loader(model, "fast"), cfg=1)
    assert all(x.shape == graph.shape and torch.equal(x[:, :, :1], frames) for x in model_inputs)
    assert trace.counts["forecast"] and "writes input frames" in trace.summary


@cache
def sample_in_float32(adapter, has_lora):
    graph = build_mini_flux_graph(64, steps=3)
    model = apply_random_lora(graph.model) if has_lora else graph.model
    return graph.sample_with_ksampler(apply_manual_schedule(model, "1x4p, 1x2p, 1xp", adapter))


@parametrize_adapter
@pytest.mark.parametrize("name", BASE_MODEL_LOADERS)
def test_base_model_is_close_to_float32_and_keeps_its_weights(name, adapter, tmp_path, monkeypatch):
    graph, model = build_mini_flux_graph(64, steps=3), load_base_model(name, tmp_path, monkeypatch)
    initial_bytes = get_weight_bytes(model)
    latent, trace = graph.sample_with_trace(apply_manual_schedule(model, "1x4p, 1x2p, 1xp", adapter))
    assert model.model.model_lowvram or name != "offloaded"
    assert count_low_resolution_steps(trace) == 2
    assert_similar(latent, sample_in_float32(adapter, has_lora=name == "offloaded"), STRICT_NMSE_LIMIT / 5)
    assert all(map(torch.equal, initial_bytes, get_weight_bytes(model)))


def apply_controlnet(graph, controlnet, seed=0, start=0.0, end=1.0, positive=None):
    """Return the positive conditioning with `controlnet` and a random hint from `seed`."""
    hint = generate_noise(1, 16, 16, 3, seed=seed).sigmoid().repeat_interleave(8, 1).repeat_interleave(8, 2)
    return execute_node(
        "ControlNetApplyAdvanced", positive=positive or graph.positive, negative=graph.negative, control_net=controlnet,
        image=hint, strength=1, start_percent=start, end_percent=end, vae=MINI_VAE,
    )[0]  # fmt: skip


@parametrize_adapter
def test_controlnet_runs_at_low_resolution(adapter):
    graph, controlnet = build_mini_flux_graph(128, steps=5), build_controlnet()
    model = apply_manual_schedule(graph.model, "2x4p, 2x2p, 1xp", adapter)
    chain = apply_controlnet(graph, controlnet, 1, positive=apply_controlnet(graph, controlnet))
    with (
        capture_inputs(controlnet.control_model.img_in) as token_inputs,
        capture_inputs(MINI_VAE.first_stage_model.taesd_encoder) as hints,
    ):
        graph.sample_with_ksampler(model, positive=chain)
    assert [tokens.shape[1] for tokens in token_inputs] == [4] * 4 + [16] * 4 + [64] * 2
    assert [hint.shape[-1] for hint in hints] == [32, 32, 64, 64, 128, 128]  # once per ControlNet and patch scale
    model = apply_manual_schedule(graph.model, "1x2p", adapter)
    results = (graph.sample_with_ksampler(model, positive=apply_controlnet(graph, controlnet, seed)) for seed in (0, 1))
    assert compute_normalized_mse(*results) > 1e-4


def test_controlnet_range_matches_baseline():
    graph, controlnet = build_mini_flux_graph(128), build_controlnet()
    positive = apply_controlnet(graph, controlnet, start=0.1, end=0.5)
    with capture_inputs(controlnet.control_model.img_in) as calls:
        baseline = graph.sample_with_ksampler(positive=positive)
        baseline_call_count = len(calls)
        graph.sample_with_ksampler(apply_manual_schedule(graph.model, "1x2p"), positive=positive)
    assert len(calls) == 2 * baseline_call_count
    assert torch.equal(graph.sample_with_ksampler(positive=positive), baseline)
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "faithful"), positive=positive)
    start, end = (step.index for step in trace.steps if step.reason == CHANGE_REASON)
    assert end - start == baseline_call_count


@pytest.mark.parametrize("cause", ["third-party class", "model function wrapper"])
def test_unsupported_controlnet_disables_low_resolution(cause):
    graph = build_mini_flux_graph(128)
    positive = apply_controlnet(graph, build_controlnet())
    control, model = positive[0][1]["control"], graph.model.clone()
    if cause == "third-party class":
        control.__class__ = type("Advanced", (type(control),), {})
    else:
        model.set_model_unet_function_wrapper(lambda apply, call: apply(call["input"], call["timestep"], **call["c"]))
    _, trace = graph.sample_with_trace(model, positive=positive)
    assert get_planned_counts(trace) == FORECAST_ONLY_COUNTS and "ControlNet" in trace.summary


def apply_step_cache(model, node, reuse_threshold=0.3, end_percent=0.95):
    inputs = {"reuse_threshold": reuse_threshold, "start_percent": 0.0, "end_percent": end_percent, "verbose": False}
    return execute_node(node, model=model, **inputs)[0]


@cache
def sample_without_step_cache(step_count):
    graph = build_mini_flux_graph(128, steps=step_count)
    return graph.sample_with_ksampler(apply_ddit_loader(graph.model))


@parametrize_order
@pytest.mark.parametrize("node", ["EasyCache", "LazyCache"])
def test_step_cache_skips_steps_and_disables_forecasts(node, loader_first):
    graph = build_mini_flux_graph(128, steps=30)
    model = apply_in_order(graph.model, apply_ddit_loader, partial(apply_step_cache, node=node), loader_first)
    with capture_inputs(graph.model.model.diffusion_model.img_in) as calls:
        latent, trace = graph.sample_with_trace(model)
    assert count_low_resolution_steps(trace) and trace.counts["cached"] and not trace.counts["forecast"]
    assert node in trace.summary and len(calls) == 30 - trace.counts["cached"]
    # The first full-resolution step must not reuse a low-resolution result.
    assert next(step for step in trace.steps if step.patch_scale == 1).skip_kind is None
    assert_similar(latent, sample_without_step_cache(30), STRICT_NMSE_LIMIT, one_step=sample_without_step_cache(1))


def test_presets_keep_their_cost_order_with_a_step_cache():
    graph = build_mini_flux_graph(64, steps=30)
    model = apply_step_cache(graph.model, "EasyCache", reuse_threshold=0, end_percent=1)
    quality, balanced, fast = (
        graph.sample_with_trace(apply_ddit_loader(model, name))[1] for name in ("quality", "balanced", "fast")
    )
    assert quality.is_baseline and "gain would be under" in quality.summary
    assert 30 > balanced.cost > fast.cost > 0


@pytest.mark.parametrize(
    ("option", "is_accelerator"),
    [("rel_l1_thresh", True), ("magcache_thresh", True), ("cache_device", False), ("kv_cache", False)],
)
def test_only_an_accelerator_option_disables_ddit(option, is_accelerator):
    graph = build_mini_flux_graph(64)
    model = graph.model.clone()
    model.model_options["transformer_options"][option] = 1
    latent, trace = graph.sample_with_trace(model)
    expected = graph.sample_with_ksampler(graph.model if is_accelerator else apply_ddit_loader(graph.model))
    assert torch.equal(latent, expected) and ("Another accelerator" in trace.summary) == is_accelerator


@pytest.mark.skipif(hasattr(comfy.ldm.wan, "model_multitalk"), reason="TeaCache does not load on this ComfyUI")
def test_teacache_pack_disables_ddit():
    load_node_pack("ComfyUI-TeaCache")
    graph = build_mini_flux_graph(64)
    settings = {"model_type": "flux", "rel_l1_thresh": 0.4, "start_percent": 0, "end_percent": 1, "cache_device": "cpu"}
    model = execute_node("TeaCache", model=graph.model, **settings)[0]
    with capture_inputs(graph.model.model.diffusion_model.single_blocks[0]) as block_inputs:
        latent, trace = graph.sample_with_trace(model)
    assert "Another accelerator" in trace.summary and 0 < len(block_inputs) < graph.steps
    assert torch.equal(latent, graph.sample_with_ksampler(model))
    assert not torch.equal(latent, graph.sample_with_ksampler())


def test_model_hooks_run_only_on_evaluated_steps():
    graph, hook_calls = build_mini_flux_graph(cfg=2), []
    model = execute_node("APG", model=graph.model, eta=1, norm_threshold=20, momentum=0)[0]
    layers = {"double_layers": "1", "single_layers": "", "start_percent": 0, "end_percent": 1}
    model = execute_node("SkipLayerGuidanceDiT", model=model, scale=0.2, **layers)[0]
    model.set_model_sampler_post_cfg_function(lambda inputs: hook_calls.append(1) or inputs["denoised"])
    latent, trace = graph.sample_with_trace(model)
    assert count_low_resolution_steps(trace) and len(hook_calls) == 24 - trace.counts["forecast"] < 24
    one_step = graph.sample_with_ksampler(model, steps=1)
    assert_similar(latent, graph.sample_with_ksampler(model), LOOSE_NMSE_LIMIT, one_step=one_step)


def apply_two_tiles(model):
    def apply_tiled(apply_model, call):
        return torch.cat([apply_model(tile, call["timestep"], **call["c"]) for tile in call["input"].chunk(2, -1)], -1)

    model = model.clone()
    model.set_model_unet_function_wrapper(apply_tiled)
    return model


def apply_tiled_diffusion(model):
    load_node_pack("ComfyUI-TiledDiffusion")
    tiles = {"tile_width": 256, "tile_height": 256, "tile_overlap": 0, "tile_batch_size": 1}
    return execute_node("TiledDiffusion", model=model, method="MultiDiffusion", **tiles)[0]


@parametrize_order
@pytest.mark.parametrize("apply_tiling", [apply_two_tiles, apply_tiled_diffusion])
def test_each_tile_is_downscaled(apply_tiling, loader_first):
    graph = build_mini_flux_graph(steps=2)
    model = apply_in_order(graph.model, partial(apply_manual_schedule, text="1x2p, 1xp"), apply_tiling, loader_first)
    with capture_inputs(graph.model.model.diffusion_model.img_in) as token_inputs:
        graph.sample_with_trace(model, latent=torch.zeros(1, 16, 32, 64))
    assert [tokens.shape[1] for tokens in token_inputs] == [64, 64, 256, 256]


def get_constant_free_memory(device=None, torch_free_too=False):
    return (2**33, 2**33) if torch_free_too else 2**33


@parametrize_order
@pytest.mark.parametrize("has_adapter", [False, True])
def test_compiled_model_keeps_static_shapes_and_does_not_recompile(
    has_adapter, loader_first, adapter_directory, monkeypatch
):
    # ComfyUI's CPU attention reads the free memory, and torch recompiles whenever that value changes.
    monkeypatch.setattr(comfy.model_management, "get_free_memory", get_constant_free_memory)
    graph, counter, dynamic_sizes = build_tiny_graph("FLUX.1 dev"), CompileCounter(), []
    adapter = save_random_adapter(graph.model, adapter_directory) if has_adapter else "built-in"
    apply_loader = partial(apply_manual_schedule, text="1x2p, 1xp", adapter=adapter)

    def record_compilation(graph_module, inputs, **_):
        """A torch.compile backend that needs no C++ compiler."""
        dynamic_sizes.extend(value for value in inputs if isinstance(value, torch.SymInt))
        return counter(graph_module, inputs)

    def compile_model(model):
        return execute_node("TorchCompileModel", model=model, backend=record_compilation)[0]

    torch._dynamo.reset()
    model = apply_in_order(graph.model, apply_loader, compile_model, loader_first)
    latent, trace = graph.sample_with_trace(model, steps=8, cfg=1)
    frame_count = counter.frame_count
    assert frame_count and not dynamic_sizes and count_low_resolution_steps(trace) == 4
    assert compute_normalized_mse(latent, graph.sample_with_ksampler(apply_loader(graph.model), steps=8, cfg=1)) < 1e-8
    graph.sample_with_ksampler(model, steps=8, cfg=1, seed=2)
    assert counter.frame_count == frame_count
