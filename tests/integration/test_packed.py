"""Latents that pack video and audio."""

import comfy.supported_models as models
import pytest
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP

from .graphs import (
    FORECAST_ONLY_COUNTS,
    apply_ddit_loader,
    apply_manual_schedule,
    compute_normalized_mse,
    count_low_resolution_steps,
    execute_node,
    generate_noise,
    get_planned_counts,
    relax_resolution_limits,
    set_cond_values,
)
from .quality import assert_similar
from .tiny_models import PACKED_MODELS, build_packed_graph
from .vaes import VideoVAE16x, assert_downscaled_by_vae, encode_test_pattern

pytestmark = pytest.mark.skipif(not hasattr(models, "MiniMaxH3"), reason="this ComfyUI has no MiniMax H3")
H3_VIDEO_SHAPE, H3_AUDIO_SHAPE = PACKED_MODELS["MiniMaxH3"][1]


@pytest.mark.parametrize("sampler", ["euler", "res_multistep", "euler_ancestral"])
@pytest.mark.parametrize("name", PACKED_MODELS)
def test_video_and_audio_are_each_close_to_baseline(name, sampler):
    graph, empty = build_packed_graph(name), NestedTensor([torch.zeros(shape) for shape in PACKED_MODELS[name][1]])
    inputs = graph.build_inputs(empty, sampler_name=sampler)
    (latent, trace), (baseline, _) = (
        execute_node("DDiTSampler", model=apply_ddit_loader(graph.model, preset), **inputs)
        for preset in ("balanced", "off")
    )
    assert get_planned_counts(trace) == ({"p": 14, "left out": 10} if "ancestral" in sampler else FORECAST_ONLY_COUNTS)
    outputs = (latent["samples"], baseline["samples"], graph.sample_with_ksampler(latent=empty, steps=1))
    for stream, expected, one_step in zip(*(output.unbind() for output in outputs), strict=True):
        assert_similar(stream, expected, 0.05 if "ancestral" in sampler else 0.01, one_step=one_step)


@pytest.mark.parametrize("sampler", ["euler", "euler_cfg_pp"])
@pytest.mark.parametrize("name", PACKED_MODELS)
def test_masked_frame_is_preserved(name, sampler):
    graph, shapes = build_packed_graph(name), PACKED_MODELS[name][1]
    init_streams, masks = [generate_noise(*shape) for shape in shapes], [torch.ones(shape) for shape in shapes]
    masks[0][:, :, 0] = 0
    inputs = graph.build_inputs(NestedTensor(init_streams), NestedTensor(masks), sampler_name=sampler)
    latent, trace = execute_node("DDiTSampler", model=graph.model, **inputs)
    assert get_planned_counts(trace) == FORECAST_ONLY_COUNTS
    assert torch.allclose(latent["samples"].unbind()[0][:, :, 0], init_streams[0][:, :, 0], atol=1e-4)


def sample_h3(model, graph, **overrides):
    """Return the output streams, the trace, and the video and the payload of each diffusion model call."""
    model, calls = model.clone(), []

    def record_call(executor, x, timestep, context, options, **inputs):
        calls.append({"video": x[0], **inputs["minimax_payload"]})
        return executor(x, timestep, context, options, **inputs)

    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "record", record_call)
    inputs = graph.build_inputs(NestedTensor([torch.zeros(H3_VIDEO_SHAPE), torch.zeros(H3_AUDIO_SHAPE)]), **overrides)
    latent, trace = execute_node("DDiTSampler", model=model, **inputs)
    return latent["samples"].unbind(), trace, calls


@pytest.mark.parametrize("patch_scale", [2, 4])
@pytest.mark.parametrize("shifts", [None, (7.0, 7.0), (9.0, 2.0)])
def test_h3_audio_trajectory_is_independent_of_the_patch_scale(shifts, patch_scale):
    graph = build_packed_graph("MiniMaxH3")
    with torch.inference_mode():  # without attention, the audio depends only on itself and its sigma
        for block in graph.model.model.diffusion_model.blocks:
            block.attn.out_proj.weight.zero_()
    model = relax_resolution_limits(graph.model)
    if shifts:
        from comfy_extras.nodes_minimax_h3 import MiniMaxH3SigmaShift

        model = MiniMaxH3SigmaShift.execute(model, *shifts)[0]
    (_, baseline_audio), _, _ = sample_h3(apply_ddit_loader(model, "off"), graph, steps=12)
    (_, audio), trace, calls = sample_h3(apply_manual_schedule(model, f"1x{patch_scale}p"), graph, steps=12)
    assert trace.counts == {f"{patch_scale}p": 12} and calls[0]["video"].shape[-1] == 8 // patch_scale
    assert compute_normalized_mse(audio, baseline_audio) < 1e-6


def test_h3_conditions_are_downscaled_and_its_video_is_upscaled():
    graph, vae = build_packed_graph("MiniMaxH3"), VideoVAE16x(24)
    keyframe, reference = encode_test_pattern((1, 24, 1, 8, 8), vae), encode_test_pattern((1, 24, 1, 4, 12), vae)
    positive = set_cond_values(
        graph.positive,
        minimax_keyframes=[{"resolved_frame_index": 0, "latent": keyframe}],
        minimax_refs=[{"kind": "image", "latent": reference, "latent_h": 4, "latent_w": 12}],
    )
    model = relax_resolution_limits(graph.model)
    (video, audio), trace, calls = sample_h3(apply_ddit_loader(model, "fast", vae=vae), graph, positive=positive)
    assert trace.upscaler_name and not trace.notes and (video.shape, audio.shape) == (H3_VIDEO_SHAPE, H3_AUDIO_SHAPE)
    downscaled, originals = (call["cond_video_latents"] for call in (calls[0], calls[-1]))
    assert [latent.shape[-2:] for latent in downscaled] == [(4, 4), (2, 6)] and torch.equal(originals[0], keyframe)
    assert_downscaled_by_vae(downscaled[0], keyframe, graph.model, vae)
    _, balanced_trace, _ = sample_h3(apply_ddit_loader(model, vae=vae), graph, positive=positive)
    assert not count_low_resolution_steps(balanced_trace)
