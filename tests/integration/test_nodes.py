"""The nodes' public inputs, and their behavior with mini-FLUX."""

import logging

import comfy.model_management
import folder_paths
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from .graphs import (
    STRICT_NMSE_LIMIT,
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    capture_inputs,
    compute_normalized_mse,
    count_low_resolution_steps,
    encode_prompt,
    execute_node,
    generate_noise,
    get_node_inputs,
    get_simple_sigmas,
    load_mini,
)
from .quality import assert_similar, assert_statistic_matches

SAMPLER_INPUTS = "model seed steps cfg sampler_name scheduler positive negative latent_image denoise"
SETTING_INPUTS = "count width height frames seed steps cfg sampler_name scheduler negative"
NODE_INPUTS = {  # saved workflows depend on this order: a new input must be optional and come last
    "DDiTLoader": "model adapter preset schedule vae",
    "DDiTSchedule": "mode budget threshold quantile order floor_2p floor_4p manual front_load last_gap safe_floors",
    "DDiTSampler": f"{SAMPLER_INPUTS} without_loader",
    "DDiTSamplerAdvanced": "noise guider sampler sigmas latent_image without_loader",
    "DDiTScheduleViewer": "trace",
    "DDiTDemoLoader": "name",
    "DDiTTrainer": "model clip prompts width height steps name form sizes rank residual all_noise_levels floor_2p "
    "floor_4p cfg frames batch_size optimizer learning_rate reuse seed gradient_checkpointing cache_mb "
    "checkpoint_every lifter_steps vae guidance",
    "DDiTCompare": f"model clip vae prompts setups {SETTING_INPUTS} contenders references",
    "DDiTContender": "model name steps sampler contenders",
    "DDiTTuner": f"model clip vae prompts adapter speedup minutes {SETTING_INPUTS}",
}


@pytest.mark.parametrize("node", NODE_INPUTS)
def test_inputs_keep_their_order_and_have_tooltips(node):
    assert list(get_node_inputs(node)) == NODE_INPUTS[node].split()
    assert all(options["tooltip"] for _, options in get_node_inputs(node).values())


def test_public_choices_are_unchanged():
    assert list(get_node_inputs("KSampler")) == SAMPLER_INPUTS.split()
    presets = get_node_inputs("DDiTLoader")["preset"][1]["options"]
    assert presets == ["balanced", "quality", "fast", "draft", "faithful", "off"]
    assert get_node_inputs("DDiTLoader")["adapter"][1]["options"][0] == "built-in"
    assert get_node_inputs("DDiTSchedule")["mode"][1]["options"] == ["guarded", "paper", "manual"]


def compute_horizontal_gradient_rms(latent):
    return latent.diff(dim=-1).square().mean().sqrt()


def compute_seam_error(latent):
    """Return the relative difference in gradient energy between the borders and the centers of 2p patches."""
    energy = latent.diff(dim=-1).square().mean((0, 1, 2))
    return abs(energy[3::4].mean() / energy[1::4].mean() - 1)


def test_default_run_uses_fewer_tokens_and_is_close_to_baseline():
    graph = build_mini_flux_graph(512, cfg=1.5)
    baseline = graph.sample_with_ksampler()
    with capture_inputs(graph.model.model.diffusion_model.img_in) as token_inputs:
        latent, trace = graph.sample_with_trace()
    token_counts = [tokens.shape[1] for tokens in token_inputs]
    assert token_counts == [step.token_count for step in trace.steps if not step.skip_kind]
    assert set(token_counts) == {256, 1024} and sum(token_counts) < 11 * 1024
    one_step = graph.sample_with_ksampler(steps=1)
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT, one_step=one_step)
    assert_statistic_matches(compute_horizontal_gradient_rms, latent, baseline, 0.1, one_step=one_step)
    patch_offsets = (
        0.25 * baseline.std() * generate_noise(1, 16, 16, 16).repeat_interleave(4, -1).repeat_interleave(4, -2)
    )
    assert compute_seam_error(latent) < 0.15 < compute_seam_error(baseline + patch_offsets)


def test_faithful_keeps_the_composition():
    graph = build_mini_flux_graph(steps=30)
    latent, baseline = (
        graph.sample_with_ksampler(apply_ddit_loader(graph.model, "faithful")),
        graph.sample_with_ksampler(),
    )
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT / 4, one_step=graph.sample_with_ksampler(steps=1))
    assert compute_normalized_mse(graph.sample_with_ksampler(seed=2), baseline) > 0.825  # the scale of the NMSE limits


@pytest.mark.parametrize("cfg", [1, 3])
def test_off_and_full_resolution_steps_are_bit_identical_to_baseline(cfg):
    graph = build_mini_flux_graph(64, cfg=cfg, steps=10)
    baseline = graph.sample_with_ksampler()
    for model in (
        apply_ddit_loader(graph.model, "off"),
        apply_manual_schedule(graph.model, "1xp"),
        apply_ddit_loader(graph.model, "faithful"),
        apply_ddit_loader(apply_ddit_loader(graph.model, "fast"), "off"),
    ):
        assert torch.equal(graph.sample_with_trace(model)[0], baseline)


def test_every_sampler_node_gives_the_same_latent(caplog):
    graph = build_mini_flux_graph(64, cfg=2)
    model, (expected, trace) = apply_ddit_loader(graph.model), graph.sample_with_trace()
    with caplog.at_level(logging.INFO):
        assert torch.equal(graph.sample_with_ksampler(model), expected) and count_low_resolution_steps(trace)
    assert trace.summary.removesuffix(f" {trace.config_note}") in caplog.text and "without_loader" in trace.config_note

    def build_inputs(model):
        prompts = {"positive": graph.positive, "negative": graph.negative}
        return {
            "noise": execute_node("RandomNoise", noise_seed=1)[0],
            "guider": execute_node("CFGGuider", model=model, cfg=2, **prompts)[0],
            "sampler": execute_node("KSamplerSelect", sampler_name="euler")[0],
            "sigmas": get_simple_sigmas(model, 24),
            "latent_image": {"samples": torch.zeros(graph.shape)},
        }

    assert torch.equal(execute_node("SamplerCustomAdvanced", **build_inputs(model))[0]["samples"], expected)
    unpatched_inputs = build_inputs(graph.model)
    output, denoised, advanced_trace = execute_node("DDiTSamplerAdvanced", **unpatched_inputs)
    assert torch.equal(output["samples"], expected) and advanced_trace.counts == trace.counts
    assert torch.allclose(denoised["samples"], expected, atol=1e-4)
    baseline = graph.sample_with_ksampler()
    assert torch.equal(execute_node("SamplerCustomAdvanced", **unpatched_inputs)[0]["samples"], baseline)
    assert torch.equal(
        execute_node("DDiTSamplerAdvanced", **unpatched_inputs, without_loader="stock")[0]["samples"], baseline
    )
    assert torch.equal(
        execute_node("DDiTSamplerAdvanced", **build_inputs(model), without_loader="stock")[0]["samples"], expected
    )


def test_sampling_does_not_modify_the_model():
    graph = build_mini_flux_graph(64)
    weights = {name: tensor.clone() for name, tensor in graph.model.model.state_dict().items()}
    baseline = graph.sample_with_ksampler()
    balanced, fast = apply_ddit_loader(graph.model), apply_ddit_loader(graph.model, "fast")
    first = graph.sample_with_ksampler(balanced)
    assert graph.sample_with_trace(fast)[1].name == "fast"
    assert torch.equal(graph.sample_with_ksampler(balanced), first) and not torch.equal(first, baseline)
    assert torch.equal(graph.sample_with_ksampler(), baseline) and not graph.model.wrappers
    assert all(torch.equal(tensor, weights[name]) for name, tensor in graph.model.model.state_dict().items())


@pytest.mark.parametrize("call_count", [1, 8])
def test_interrupt_inside_a_block_does_not_affect_later_runs(call_count):
    graph = build_mini_flux_graph(64)
    model = apply_ddit_loader(graph.model)
    baseline, patched, calls = graph.sample_with_ksampler(), graph.sample_with_ksampler(model), []

    def interrupt_at_call_count(*_):
        calls.append(1)
        comfy.model_management.interrupt_current_processing(len(calls) == call_count)

    hook = graph.model.model.diffusion_model.single_blocks[2].register_forward_pre_hook(interrupt_at_call_count)
    with hook, pytest.raises(comfy.model_management.InterruptProcessingException):
        graph.sample_with_ksampler(model)
    assert len(calls) == call_count
    assert torch.equal(graph.sample_with_ksampler(), baseline) and torch.equal(
        graph.sample_with_ksampler(model), patched
    )


def test_second_loader_replaces_the_first():
    graph = build_mini_flux_graph(64)
    latent = graph.sample_with_ksampler(apply_ddit_loader(apply_ddit_loader(graph.model, "quality"), "fast"))
    assert torch.equal(latent, graph.sample_with_ksampler(apply_ddit_loader(graph.model, "fast")))


def test_unknown_keyword_argument_reaches_the_model():
    graph, calls = build_mini_flux_graph(64), []
    model = apply_ddit_loader(graph.model)
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "new", lambda executor, *a, **k: executor(*a, **k, future=7))
    model.add_wrapper_with_key(
        WrappersMP.DIFFUSION_MODEL, "record", lambda executor, *a, **k: calls.append(k["future"]) or executor(*a, **k)
    )
    _, trace = graph.sample_with_trace(model)
    assert count_low_resolution_steps(trace) and calls == [7] * (24 - trace.counts["forecast"])


def test_non_flow_model_runs_as_baseline():
    graph = build_mini_flux_graph(64, steps=12)
    model = execute_node("ModelSamplingDiscrete", model=graph.model, sampling="eps", zsnr=False)[0]
    latent, trace = graph.sample_with_trace(model)
    assert torch.equal(latent, graph.sample_with_ksampler(model)) and "not sampled as a flow" in trace.summary


@pytest.mark.parametrize(("overrides", "line_count"), [({}, 27), ({"denoise": 0.0}, 1), ({"steps": 4}, 1)])
def test_viewer_accepts_any_trace(overrides, line_count):
    _, trace = build_mini_flux_graph(64).sample_with_trace(**overrides)
    chart, report = execute_node("DDiTScheduleViewer", trace=trace)
    assert chart.shape[::3] == (1, 3) and 0 <= chart.min() < chart.max() <= 1
    assert report.startswith(trace.summary) and len(report.splitlines()) == line_count


def test_demo_image_has_the_prompted_color():
    graph, vae = build_mini_flux_graph(cfg=3, steps=6), load_mini("mini-flux")[2]
    for channel, color in enumerate(("RED", "GREEN", "BLUE")):
        latent = graph.sample_with_ksampler(positive=encode_prompt(f"A {color} circle on black"))
        image = execute_node("VAEDecode", vae=vae, samples={"samples": latent})[0]
        assert image.shape == (1, 256, 256, 3) and image.mean((0, 1, 2)).argmax() == channel


@pytest.mark.parametrize("node", ["DDiTCompare", "DDiTTuner", "DDiTTrainer"])
@pytest.mark.parametrize("prompts", ['"Mine.TXT" ', None], ids=["typed", "linked"])
def test_fingerprint_changes_with_the_prompt_file(node, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    get_fingerprint, fingerprints = nodes.NODE_CLASS_MAPPINGS[node].fingerprint_inputs, []
    for text in ("a red ring", "a blue square"):
        (tmp_path / "Mine.TXT").write_text(text)
        fingerprints += [get_fingerprint(prompts=prompts), get_fingerprint(prompts=prompts)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2] and get_fingerprint(prompts="../outside.txt")


def test_summary_reports_whether_a_schedule_overrides_off():
    graph, schedule = build_mini_flux_graph(64, steps=12), execute_node("DDiTSchedule", mode="guarded", budget=5)[0]
    for connected_schedule, message in (
        (schedule, "schedule replaces the preset"),
        (None, "Ran as stock. The preset is off."),
    ):
        model = execute_node(
            "DDiTLoader", model=graph.model, adapter="built-in", preset="off", schedule=connected_schedule
        )[0]
        assert message in graph.sample_with_trace(model)[1].summary
