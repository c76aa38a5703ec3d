"""ComfyUI's step caches beside DDiT, in either order, on an image model and on one with audio."""

import comfy.supported_models as models
import nodes
import pytest
import torch
from comfy.nested_tensor import NestedTensor

from .graphs import (
    apply_ddit_loader,
    build_mini_flux_graph,
    capture_inputs,
    compute_normalized_mse,
    count_low_resolution_steps,
    execute_node,
    relax_resolution_limits,
)
from .tiny_models import PACKED_MODELS, build_packed_graph

COMMON_INPUTS = {"reuse_threshold": 0.3, "start_percent": 0.0, "end_percent": 0.9}
CACHE_INPUTS = {
    "EasyCache": COMMON_INPUTS | {"verbose": False},
    "LazyCache": COMMON_INPUTS | {"verbose": False},
    "ForecastCache": COMMON_INPUTS | {"max_skip": 2},
}
parametrize_order = pytest.mark.parametrize("loader_first", [True, False])


def apply_cache(model, name):
    if name not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip(f"this ComfyUI has no {name}")
    return execute_node(name, model=model, **CACHE_INPUTS[name])[0]


def apply_loader_and_cache(model, preset, cache_name, loader_first):
    if loader_first:
        return apply_cache(apply_ddit_loader(model, preset), cache_name)
    return apply_ddit_loader(apply_cache(model, cache_name), preset)


@parametrize_order
@pytest.mark.parametrize("preset", ["balanced", "fast"])
def test_forecast_cache_skips_steps_at_both_resolutions(preset, loader_first):
    graph = build_mini_flux_graph(128, steps=30)
    with capture_inputs(graph.model.model.diffusion_model.img_in) as model_calls:
        latent, trace = graph.sample_with_trace(
            apply_loader_and_cache(graph.model, preset, "ForecastCache", loader_first)
        )
    assert count_low_resolution_steps(trace) and not trace.counts["forecast"]
    assert "ForecastCache already skips" in trace.summary
    assert len(model_calls) == 30 - trace.counts["cached"] < 25
    full_resolution_steps = [step for step in trace.steps if step.patch_scale == 1]
    assert [step.skip_kind for step in full_resolution_steps[:2]] == [None, None]
    assert any(step.skip_kind for step in full_resolution_steps)
    baseline = graph.sample_with_ksampler()
    without_cache = graph.sample_with_ksampler(apply_ddit_loader(graph.model, preset))
    assert compute_normalized_mse(latent, baseline) < 1.2 * compute_normalized_mse(without_cache, baseline)


@parametrize_order
def test_faithful_leaves_forecasting_to_forecast_cache(loader_first):
    graph = build_mini_flux_graph(64, steps=30)
    latent, trace = graph.sample_with_trace(
        apply_loader_and_cache(graph.model, "faithful", "ForecastCache", loader_first)
    )
    assert torch.equal(latent, graph.sample_with_ksampler(apply_cache(graph.model, "ForecastCache")))
    assert "ForecastCache already skips" in trace.summary


@pytest.mark.skipif(not hasattr(models, "MiniMaxH3"), reason="this ComfyUI has no MiniMax H3")
@parametrize_order
@pytest.mark.parametrize("cache_name", CACHE_INPUTS)
def test_cache_runs_on_video_with_audio(cache_name, loader_first):
    graph, shapes = build_packed_graph("MiniMaxH3"), PACKED_MODELS["MiniMaxH3"][1]
    model = apply_loader_and_cache(relax_resolution_limits(graph.model), "fast", cache_name, loader_first)
    latent, trace = execute_node(
        "DDiTSampler", model=model, **graph.build_inputs(NestedTensor(list(map(torch.zeros, shapes))))
    )
    assert count_low_resolution_steps(trace) and trace.counts["cached"] and not trace.counts["forecast"]
    assert [stream.shape for stream in latent["samples"].unbind()] == shapes
