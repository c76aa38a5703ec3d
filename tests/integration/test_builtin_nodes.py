"""ComfyUI's Context Windows, Seamless Tiling and RGBA VAEs beside DDiT."""

import logging
import re

import comfy.sd
import comfy.supported_models as models
import pytest
import torch
from comfy.nested_tensor import NestedTensor
from torch.nn.functional import pad

from ddit_core.demo.models import load_mini_weights

from .graphs import (
    apply_ddit_loader,
    build_batched_graph,
    build_mini_flux_graph,
    compute_normalized_mse,
    relax_resolution_limits,
)
from .tiny_models import build_packed_graph
from .vaes import MINI_VAE


def get_logged_speedups(caplog):
    return list(map(float, re.findall(r"DDiT: About ([\d.]+)x faster", caplog.text)))


@pytest.mark.skipif(not hasattr(models, "MiniMaxH3Image"), reason="this ComfyUI has no sequential context windows")
@pytest.mark.parametrize("sequential_steps", [0, 8, 20])
def test_context_windows_give_one_result_in_either_order(sequential_steps, caplog):
    from comfy_extras.nodes_context_windows import MiniMaxH3ContextWindowsNode

    def add_windows(model):
        return MiniMaxH3ContextWindowsNode.execute(model, 39, 5, "pyramid", True, False, sequential_steps)[0]

    graph = build_packed_graph("MiniMaxH3")
    model = relax_resolution_limits(graph.model)
    empty = NestedTensor([torch.zeros(1, 24, 22, 8, 8), torch.zeros(1, 32, 2, 122)])
    with caplog.at_level(logging.INFO):
        loader_first = graph.sample_with_ksampler(
            add_windows(apply_ddit_loader(model)), latent=empty, steps=20
        ).unbind()
    speedups = get_logged_speedups(caplog)
    loader_last = graph.sample_with_ksampler(apply_ddit_loader(add_windows(model)), latent=empty, steps=20).unbind()
    assert all(map(torch.equal, loader_first, loader_last))
    assert len(speedups) == {0: 1, 8: 3, 20: 2}[sequential_steps] and min(speedups) >= 1.3
    baseline, other_seed = (
        graph.sample_with_ksampler(add_windows(model), latent=empty, steps=20, seed=seed) for seed in (1, 2)
    )
    for stream, expected, control in zip(loader_first, baseline.unbind(), other_seed.unbind(), strict=True):
        assert compute_normalized_mse(stream, expected) < 0.25 < compute_normalized_mse(control, expected)


def test_wrapper_that_samples_twice_gets_a_plan_for_each_call(caplog):
    def sample_in_halves(run, guider, sigmas, extra_args, callback, noise, latent, mask, *args):
        halves = zip(noise.chunk(2, -1), latent.chunk(2, -1), strict=True)
        return torch.cat([run(guider, sigmas, extra_args, callback, *half, mask, *args) for half in halves], -1)

    graph = build_mini_flux_graph(64)
    model = apply_ddit_loader(graph.model, "fast")
    model.add_wrapper_with_key("sampler_sample", "halves", sample_in_halves)
    with caplog.at_level(logging.INFO):
        graph.sample_with_ksampler(model, latent=torch.zeros(1, 16, 8, 16))
    assert [speedup > 3 for speedup in get_logged_speedups(caplog)] == [True, True]


@torch.inference_mode()
def compute_seam_ratio(latent):
    """Return the gradient at the seam of 256 px tiles over the mean at token borders, on the axis with the maximum."""
    images = MINI_VAE.decode(latent.roll((16, 16), (-2, -1)))
    gradients = [images.diff(dim=axis).abs().movedim(axis, 0).flatten(1).mean(1) for axis in (1, 2)]
    return max(float(gradient[127] / gradient[15::16].mean()) for gradient in gradients)


@pytest.mark.skipif(not hasattr(comfy.sd.VAE, "seamless_tiling"), reason="this ComfyUI has no Seamless Tiling")
@pytest.mark.parametrize("upscaler", ["DCT", "VAE", "adapter"])
def test_seamless_tiling_has_no_seam(upscaler):
    from comfy_extras.nodes_seamless import SeamlessTiling

    graph = build_batched_graph(256, 3, cfg=3, steps=20)
    inputs = {"VAE": {"vae": MINI_VAE}, "adapter": {"adapter": "mini-flux.safetensors"}}.get(upscaler, {})
    model = apply_ddit_loader(graph.model, "draft", **inputs)
    tiled, untiled = map(graph.sample_with_ksampler, (SeamlessTiling.execute(model, True, True)[0], model))
    assert compute_seam_ratio(tiled) < 1.3 < compute_seam_ratio(untiled)


class RGBAVAE(comfy.sd.VAE):
    """The mini VAE with an opaque alpha channel, as Qwen-Image 2.1's has."""

    def encode(self, pixels):
        return super().encode(pixels[..., :3])

    def decode(self, latent):
        return pad(super().decode(latent), (0, 1), value=1)


def test_rgba_vae_upscales_like_its_rgb_form():
    graph, vae = build_mini_flux_graph(64), RGBAVAE(load_mini_weights("mini-vae"))
    latent, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "draft", vae=vae))
    expected = graph.sample_with_ksampler(apply_ddit_loader(graph.model, "draft", vae=MINI_VAE))
    assert trace.upscaler_name and compute_normalized_mse(latent, expected) < 1e-6
