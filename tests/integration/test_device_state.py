"""State that ComfyUI keeps on a GPU: CUDA graphs, allocation graphs and loaded models. CUDA itself is mocked."""

import sys
from contextlib import nullcontext
from unittest.mock import MagicMock

import comfy.model_management
import comfy.ops
import pytest
import torch

from .graphs import (
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    count_low_resolution_steps,
    execute_node,
    get_simple_sigmas,
    load_mini,
    sample_advanced,
)
from .test_adapters import save_random_adapter
from .test_compare import build_inputs as build_compare_inputs
from .tiny_models import TINY_MODELS, build_tiny_graph

model_prefetch = sys.modules.get("comfy.model_prefetch")
needs_cuda_graphs = pytest.mark.skipif("Krea 2" not in TINY_MODELS, reason="this ComfyUI captures no CUDA graphs")


@pytest.fixture
def mock_cuda(monkeypatch):
    """Let ComfyUI's own graph code run on a CPU. Yields the allocation graphs that it opens."""
    allocation_graphs = []

    def record_allocations(*_):
        allocation_graphs.append(MagicMock(rogue_count=0))
        return allocation_graphs[-1]

    for name, value in {
        "malloc_graph_enabled": lambda device: True,
        "make_prefetch_queue": lambda blocks, *_: [None, *blocks, None],
        "pin_modules": lambda *_: (None, True),
        "_warmup_blas": MagicMock(),
        "comfy_aimdo": MagicMock(**{"malloc_graph.record": record_allocations}),
        "ck": MagicMock(),
        "GRAPH_CAPTURE_STREAMS": {},
        "torch": MagicMock(**{"cuda.graph.return_value": nullcontext(), "cuda.stream.return_value": nullcontext()}),
        "comfy": MagicMock(),
    }.items():
        monkeypatch.setattr(model_prefetch, name, value)
    yield allocation_graphs
    model_prefetch.cleanup_prefetch_queues()


@needs_cuda_graphs
def test_cuda_graph_is_replayed_only_at_the_size_it_was_captured_at(mock_cuda, monkeypatch):
    graph, widths, replays = build_tiny_graph("Krea 2"), [], []
    network = graph.model.model.diffusion_model
    monkeypatch.setattr(network, "diffusion_graphs", True)
    monkeypatch.setattr(network.blocks[0], "_v_block", object(), raising=False)

    def capture_graph():
        captured_width = widths[-1]
        return MagicMock(replay=lambda: replays.append((captured_width, widths[-1])))

    model_prefetch.torch.cuda.CUDAGraph = capture_graph
    model = apply_manual_schedule(graph.model, "1x2p, 1xp, 1x2p")
    model.add_wrapper_with_key(
        "diffusion_model",
        "record",
        lambda run, x, *args, **kwargs: widths.append(x.shape[-1]) or run(x, *args, **kwargs),
    )
    graph.sample_with_ksampler(model, steps=12, cfg=1)
    assert replays == [(12, 12)] * 3 + [(24, 24)] * 3 + [(12, 12)] * 3
    assert not hasattr(network.blocks[0], "_comfy_graph")  # a full-resolution run may follow in the same node


@needs_cuda_graphs
def test_open_allocation_graph_is_aborted_before_a_retry(mock_cuda):
    def raise_on_low_resolution(run, x, *args, **kwargs):
        """As MiniMax H3 does, opens the allocation graph without a `finally`."""
        is_open.append(model_prefetch.malloc_graph_recording())
        if x.shape != graph.shape:
            model_prefetch.malloc_graph_begin(x.device)
            raise RuntimeError("sizes do not match")
        return run(x, *args, **kwargs)

    graph, is_open = build_tiny_graph("FLUX.1 dev"), []
    graph.model.add_wrapper_with_key("diffusion_model", "fail", raise_on_low_resolution)
    assert "does not fit" in graph.sample_with_trace(cfg=1)[1].summary
    assert not any(is_open) and [allocations.abort.call_count for allocations in mock_cuda] == [1]


@pytest.mark.skipif(not hasattr(comfy.model_management, "EPHEMERAL_MODELS"), reason="this ComfyUI keeps none")
@pytest.mark.usefixtures("dino")
def test_comparison_releases_ephemeral_models_between_samples(tmp_path, monkeypatch):
    def register_state(run, *args, **kwargs):
        pending_counts.append(len(comfy.model_management.EPHEMERAL_MODELS))
        comfy.model_management.register_ephemeral_model(MagicMock())
        return run(*args, **kwargs)

    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path))
    inputs, pending_counts = build_compare_inputs(count=2, steps=2), []
    inputs["model"].add_wrapper_with_key("outer_sample", "register", register_state)
    execute_node("DDiTCompare", setups="steps=1", **inputs)
    assert len(pending_counts) >= 4 and not any(pending_counts)


def test_both_models_of_a_guider_reload_after_the_vae(monkeypatch):
    from comfy_extras import nodes_custom_sampler

    if not hasattr(nodes_custom_sampler, "DualModelGuider"):
        pytest.skip("this ComfyUI has no Dual Model CFG Guider")
    graph, vae = build_mini_flux_graph(64), load_mini("mini-flux")[2]
    load_models = comfy.model_management.load_models_gpu
    model = apply_ddit_loader(graph.model, "draft", vae=vae)
    negative_model = execute_node("ModelSamplingSD3", model=load_mini("mini-edit")[0], shift=2)[0]
    prompts = {"positive": graph.positive, "negative": graph.negative}
    guider = execute_node("DualModelGuider", model=model, model_negative=negative_model, cfg=2, **prompts)[0]

    def load_on_small_device(models, **options):
        if models == [vae.patcher]:
            comfy.model_management.unload_all_models()
        load_models(models, **options)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_on_small_device)
    assert sample_advanced(graph, model, get_simple_sigmas(model, 20), guider=guider)[1].upscaler_name
    assert {model, negative_model} <= set(comfy.model_management.loaded_models())


@pytest.mark.skipif(not hasattr(comfy.ops, "_fp16_linear_wanted"), reason="this ComfyUI has no fused fp16 linear")
def test_wan_adapter_acts_under_fp16_accumulation(adapter_directory, monkeypatch):
    graph = build_tiny_graph("Wan T2V")
    model = apply_manual_schedule(
        graph.model, "1x2p", save_random_adapter(graph.model, adapter_directory, key_part="lora")
    )
    expected = graph.sample_with_ksampler(model, steps=2)
    monkeypatch.setattr(comfy.ops, "_fp16_linear_wanted", lambda x: True)
    latent, trace = graph.sample_with_trace(model, steps=2)
    assert count_low_resolution_steps(trace) == 2 and torch.equal(latent, expected)
