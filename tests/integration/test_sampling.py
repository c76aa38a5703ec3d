"""Sampling inputs: sizes, batches, step counts, partial runs, masks and regions."""

from functools import cache, partial

import comfy.samplers
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from .graphs import (
    CHANGE_REASON,
    FORECAST_ONLY_COUNTS,
    LOOSE_NMSE_LIMIT,
    STRICT_NMSE_LIMIT,
    apply_ddit_loader,
    apply_manual_schedule,
    build_batched_graph,
    build_mini_flux_graph,
    build_mini_wan_graph,
    capture_inputs,
    compute_normalized_mse,
    count_low_resolution_steps,
    encode_prompt,
    execute_node,
    generate_noise,
    get_planned_counts,
    get_simple_sigmas,
    record_model_calls,
    relax_resolution_limits,
    sample_advanced,
    sample_advanced_with_denoised,
    set_cond_values,
    stub_diffusion_model,
)
from .quality import assert_error_below, assert_similar, assert_statistic_matches
from .tiny_models import build_tiny_graph


@pytest.mark.parametrize("shape", [(135, 240), (75, 100), (17, 9), (3, 2), (2, 41)])
def test_odd_latent_shape_runs_at_low_resolution(shape):
    graph = build_tiny_graph("FLUX.1 dev")
    model = apply_manual_schedule(graph.model, "1x4p, 1x2p")
    latent, trace = graph.sample_with_trace(model, latent=torch.zeros(1, 16, *shape), steps=2, cfg=1)
    assert latent.shape == (1, 16, *shape) and trace.counts == {"4p": 1, "2p": 1}


def test_small_image_disables_low_resolution():
    _, trace = build_mini_flux_graph().sample_with_trace(latent=torch.zeros(1, 16, 3, 5))
    assert get_planned_counts(trace) == FORECAST_ONLY_COUNTS and "too small" in trace.summary


def test_single_frame_video_runs_at_low_resolution():
    latent, trace = build_mini_wan_graph(64, frames=1).sample_with_trace()
    assert latent.shape == (1, 16, 1, 8, 8) and count_low_resolution_steps(trace)


@pytest.mark.parametrize("steps", [1, 4, 6])
def test_few_step_run_equals_baseline(steps):
    graph = build_mini_flux_graph(64, steps=steps)
    latent, trace = graph.sample_with_trace()
    assert torch.equal(latent, graph.sample_with_ksampler()) and "6 steps or fewer" in trace.summary


@pytest.mark.parametrize(("steps", "start", "stop"), [(8, 0, 5), (8, 4, None), (12, 6, None)])
def test_few_step_partial_run_runs_as_baseline(steps, start, stop):
    graph = build_mini_wan_graph(64)
    _, trace = sample_advanced(graph, graph.model, get_simple_sigmas(graph.model, steps)[start:stop])
    assert "Ran as stock" in trace.summary


@pytest.mark.parametrize("steps", [15, 24, 50, 200])
def test_budget_holds_at_any_step_count(steps):
    _, trace = build_mini_flux_graph(64).sample_with_trace(steps=steps)
    assert [step.index for step in trace.steps] == list(range(steps))
    assert 10 < trace.cost + trace.saved_count <= 11


def test_error_controller_saves_evaluations_at_low_cfg_without_a_higher_error():
    costs, errors = {}, {}
    for cfg in 1, 3:
        graph = build_mini_flux_graph(steps=50, cfg=cfg)
        latent, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "faithful"))
        baseline = graph.sample_with_ksampler()
        assert_similar(latent, baseline, STRICT_NMSE_LIMIT)
        costs[cfg], errors[cfg] = trace.cost, compute_normalized_mse(latent, baseline)
    assert costs[1] < costs[3] == 14 and errors[1] < errors[3]


@pytest.mark.parametrize("cfg", [1, 3])
@pytest.mark.parametrize("splits_conds", [False, True])
def test_manual_schedule_gives_each_batch_item_its_single_result(cfg, splits_conds, monkeypatch):
    graph = build_mini_flux_graph(64, cfg=cfg, steps=6)
    model, latents = apply_manual_schedule(graph.model, "2x4p, 2x2p, 2xp"), generate_noise(2, 16, 8, 8)
    if splits_conds:
        monkeypatch.setattr(comfy.samplers, "can_concat_cond", lambda a, b: a is b)

    def sample_latents(indices):
        return graph.sample_with_ksampler(model, latent_image={"samples": latents[indices], "batch_index": indices})

    with capture_inputs(graph.model.model.diffusion_model.img_in) as token_inputs:
        batched = sample_latents([0, 1])
    calls_per_step = 2 if splits_conds and cfg != 1 else 1
    expected_counts = [token_count for token_count in (1, 4, 16) for _ in range(2 * calls_per_step)]
    assert [tokens.shape[1] for tokens in token_inputs] == expected_counts
    assert compute_normalized_mse(torch.cat([sample_latents([0]), sample_latents([1])]), batched) < 1e-6


def sample_batch_items(graph, model, indices):
    """Return the latent and the trace for the prompts and the noise of `graph` at `indices`."""
    text, options = graph.positive[0]
    positive = [[text[indices], {"pooled_output": options["pooled_output"][indices]}]]
    latent_image = {"samples": torch.zeros(graph.shape)[indices], "batch_index": indices}
    return graph.sample_with_trace(model, positive=positive, latent_image=latent_image)


def assert_batch_items_are_independent(graph, model):
    """Assert that the batch of `graph` equals its items sampled one by one, and return the traces of those runs."""
    indices = list(range(graph.shape[0]))
    latents, traces = zip(*(sample_batch_items(graph, model, [index]) for index in indices), strict=True)
    assert compute_normalized_mse(sample_batch_items(graph, model, indices)[0], torch.cat(latents)) < 1e-6
    return traces


@pytest.mark.parametrize("schedule", [{"budget": 11}, {"budget": 9, "floor_2p": 0.3, "floor_4p": 1}])
def test_batch_items_are_independent_in_guarded_mode(schedule):
    graph = build_batched_graph(64, 3, cfg=3)
    traces = assert_batch_items_are_independent(
        graph, apply_ddit_loader(relax_resolution_limits(graph.model), **schedule)
    )
    assert all(map(count_low_resolution_steps, traces))


def test_batch_items_are_independent_under_the_error_controller():
    graph = build_batched_graph(64, 3, steps=50, cfg=2)
    traces = assert_batch_items_are_independent(graph, apply_ddit_loader(graph.model, "faithful"))
    assert len({tuple(step.kind for step in trace.steps) for trace in traces}) > 1


def test_batch_items_are_independent_in_paper_mode():
    graph = build_batched_graph(64, 3, cfg=3)
    apply_paper_mode = partial(apply_ddit_loader, relax_resolution_limits(graph.model), mode="paper")
    traces = [sample_batch_items(graph, apply_paper_mode(threshold=9), [index])[1] for index in range(3)]
    signals = [next(step.signal[step.patch_scale] for step in trace.steps if step.signal) for trace in traces]
    threshold = sum(sorted(signals)[:2]) / 2  # only one item's first signal is under it
    traces = assert_batch_items_are_independent(graph, apply_paper_mode(threshold=threshold))
    assert len({tuple(step.patch_scale for step in trace.steps) for trace in traces}) > 1


@pytest.mark.parametrize("schedule", [{"budget": 11}, {"budget": 9, "floor_2p": 0.3, "floor_4p": 1}])
def test_guarded_mode_ignores_the_threshold_and_reports_it(schedule):
    graph = build_mini_flux_graph(64, cfg=3)
    (latent, trace), (expected, plain_trace) = (
        graph.sample_with_trace(apply_ddit_loader(graph.model, threshold=threshold, **schedule))
        for threshold in (1e-6, 0)
    )
    assert torch.equal(latent, expected) and count_low_resolution_steps(trace)
    assert "threshold is ignored" in trace.summary and "threshold" not in plain_trace.summary


def test_img2img_budget_is_proportional_to_its_denoise():
    graph = build_mini_flux_graph(steps=20)
    first_pass = {"samples": graph.sample_with_ksampler(apply_ddit_loader(graph.model, "fast"))}
    upscaled = execute_node("LatentUpscaleBy", samples=first_pass, upscale_method="bicubic", scale_by=1.25)[0][
        "samples"
    ]
    latent, trace = graph.sample_with_trace(latent=upscaled, denoise=0.5)
    assert trace.counts == {"p": 5, "forecast": 15} and "noisy enough" in trace.summary
    baseline, one_step = (graph.sample_with_ksampler(latent=upscaled, denoise=0.5, steps=steps) for steps in (20, 1))
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT / 10, one_step=one_step, no_step=upscaled)


def test_split_sigmas_match_a_single_run():
    graph = build_mini_flux_graph()
    sigmas = get_simple_sigmas(graph.model, 30)
    intermediate, first_trace = sample_advanced(graph, graph.model, sigmas[:16])
    latent, second_trace = sample_advanced(graph, graph.model, sigmas[15:], intermediate)
    assert count_low_resolution_steps(first_trace) and not count_low_resolution_steps(second_trace)
    assert first_trace.cost + second_trace.cost <= 11
    expected, _ = graph.sample_with_trace(steps=30)
    assert_similar(latent, expected, STRICT_NMSE_LIMIT / 2, one_step=graph.sample_with_ksampler(steps=1))


@pytest.mark.parametrize("sigmas", [[0.1, 0.5, 0.9] * 4, [14.0 - i for i in range(15)], [1.0] * 6 + [0.5] * 6 + [0]])
def test_invalid_sigmas_run_as_baseline(sigmas):
    graph = build_mini_flux_graph(64)
    latent, trace = sample_advanced(graph, graph.model, torch.tensor(sigmas))
    assert torch.equal(latent, sample_advanced(graph, apply_ddit_loader(graph.model, "off"), torch.tensor(sigmas))[0])
    assert "sigmas do not fall" in trace.summary


@cache
def sample_denoised_output(preset, step_count):
    graph = build_batched_graph(128, 4, cfg=3)
    sigmas = get_simple_sigmas(graph.model, 30)[: step_count + 1]
    return sample_advanced_with_denoised(graph, apply_ddit_loader(graph.model, preset), sigmas)[1]


@pytest.mark.parametrize("preset", ["faithful", "balanced", "fast"])
@pytest.mark.parametrize("step_count", [9, 15])
def test_denoised_output_of_a_partial_run_is_close_to_baseline(preset, step_count):
    denoised, baseline = (sample_denoised_output(name, step_count) for name in (preset, "off"))
    assert_statistic_matches(torch.std, denoised, baseline, 0.03)
    assert_error_below(compute_normalized_mse, denoised, baseline, LOOSE_NMSE_LIMIT / 2)


@pytest.mark.parametrize("sampler", ["euler", "res_multistep"])
@pytest.mark.parametrize("steps", [7, 8, 11])
def test_short_run_is_evaluated_only_at_the_scheduled_sigmas(steps, sampler):
    graph = build_batched_graph(128, 4, steps=steps, cfg=2)
    model, calls = record_model_calls(graph.model)
    latent, trace = graph.sample_with_trace(model, sampler_name=sampler)
    assert {float(call["t"][0]) for call in calls} < set(get_simple_sigmas(model, steps).tolist())
    assert steps / len(calls) >= 1.33 and trace.cost == len(calls)
    baseline = graph.sample_with_ksampler(sampler_name=sampler)
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT, one_step=graph.sample_with_ksampler(steps=1))


def test_small_speedup_stays_at_full_resolution():
    graph = build_mini_flux_graph(steps=12, cfg=3)
    latent, trace = graph.sample_with_trace()
    assert not count_low_resolution_steps(trace) and trace.speedup >= 1.33
    one_step = graph.sample_with_ksampler(steps=1)
    assert_similar(latent, graph.sample_with_ksampler(), STRICT_NMSE_LIMIT / 4, one_step=one_step)


def test_quality_preset_is_closer_to_baseline_than_faithful():
    graph = build_batched_graph(128, 4, steps=40, cfg=3)
    baseline, quality, faithful = (
        graph.sample_with_ksampler(apply_ddit_loader(graph.model, name)) for name in ("off", "quality", "faithful")
    )
    assert compute_normalized_mse(quality, baseline) < 0.7 * compute_normalized_mse(faithful, baseline)


def test_sampler_that_resizes_the_latent_equals_baseline():
    def sample_at_half_size(model, x, sigmas, **options):
        return comfy.samplers.k_diffusion_sampling.sample_euler(model, x[..., ::2, ::2], sigmas, **options)

    graph, sampler = build_mini_flux_graph(128), comfy.samplers.KSAMPLER(sample_at_half_size)
    sigmas = get_simple_sigmas(graph.model, 12)
    latent, trace = sample_advanced(graph, graph.model, sigmas, sampler=sampler)
    baseline, _ = sample_advanced(graph, apply_ddit_loader(graph.model, "off"), sigmas, sampler=sampler)
    assert torch.equal(latent, baseline) and "resizes the latent" in trace.summary


def test_dual_cfg_guider_is_close_to_baseline():
    graph = build_mini_flux_graph()
    prompts = {"cond1": graph.positive, "cond2": encode_prompt("red"), "negative": graph.negative}

    def sample_with_dual_cfg(model):
        guider = execute_node(
            "DualCFGGuider", model=model, cfg_conds=2, cfg_cond2_negative=1, style="regular", **prompts
        )
        return sample_advanced(graph, model, get_simple_sigmas(model, 24), guider=guider[0])

    (baseline, _), (latent, trace) = map(sample_with_dual_cfg, (apply_ddit_loader(graph.model, "off"), graph.model))
    assert count_low_resolution_steps(trace)
    assert_similar(latent, baseline, LOOSE_NMSE_LIMIT, one_step=graph.sample_with_ksampler(steps=1))


@pytest.mark.parametrize("is_differential", [False, True])
def test_inpainting_preserves_the_latent_outside_the_mask(is_differential):
    graph = build_mini_flux_graph()
    original = graph.sample_with_ksampler(positive=encode_prompt("a green square on sand"), steps=4)
    mask = torch.zeros(1, 32, 32)
    mask[:, :, 12:] = torch.linspace(0.3, 1, 20) if is_differential else 1
    model = execute_node("DifferentialDiffusion", model=graph.model)[0] if is_differential else graph.model
    latent, trace = graph.sample_with_trace(model, latent=original, mask=mask)
    assert count_low_resolution_steps(trace) and trace.counts["forecast"]
    assert torch.allclose(latent[..., :12], original[..., :12], atol=1e-4)
    baseline, one_step = (
        graph.sample_with_ksampler(model, latent=original, mask=mask, steps=steps) for steps in (graph.steps, 1)
    )
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT / 2, one_step=one_step, no_step=original)
    assert not trace.heatmap[:, :3].any() and trace.heatmap[:, 3:].all()


@pytest.mark.parametrize("key", ["mask", "area"])
def test_regional_prompts_apply_at_low_resolution(key):
    graph, left_mask = build_mini_flux_graph(steps=2), torch.zeros(1, 32, 64)
    left_mask[..., :32] = 1
    left_region, right_region = [(32, 32, 0, 0), (32, 32, 0, 32)] if key == "area" else [left_mask, 1 - left_mask]
    model = apply_manual_schedule(graph.model, "1x2p")

    def sample_with_right_prompt(prompt):
        positive = set_cond_values(encode_prompt("sand"), **{key: left_region})
        positive += set_cond_values(encode_prompt(prompt), **{key: right_region})
        return graph.sample_with_trace(model, positive=positive, latent=torch.zeros(1, 16, 32, 64))

    (first, trace), (second, _) = map(sample_with_right_prompt, ("navy", "black"))
    left_change, right_change = map(compute_normalized_mse, first.chunk(2, -1), second.chunk(2, -1))
    assert trace.counts == {"2p": 2} and right_change > 10 * left_change


def test_small_areas_disable_low_resolution():
    graph = build_mini_flux_graph()
    positive = [cond for x in (0, 16) for cond in set_cond_values(graph.positive, area=(32, 16, 0, x))]
    _, trace = graph.sample_with_trace(positive=positive)
    assert get_planned_counts(trace) == FORECAST_ONLY_COUNTS and "too small" in trace.summary


def test_step_with_a_prompt_change_is_evaluated():
    graph = build_mini_flux_graph(128, steps=50)
    positive = set_cond_values(graph.positive, end_percent=0.6)
    positive += set_cond_values(encode_prompt("blue star"), start_percent=0.6)
    with capture_inputs(graph.model.model.diffusion_model.txt_in) as texts:
        graph.sample_with_ksampler(positive=positive)
    change_indices = [index for index in range(1, 50) if not torch.equal(texts[index], texts[index - 1])]
    _, trace = graph.sample_with_trace(positive=positive)
    assert change_indices and [step.index for step in trace.steps if step.reason == CHANGE_REASON] == change_indices


def test_memory_overhead_at_4096_px_is_at_most_six_latents():
    """The diffusion model is a stub: it would take minutes, and its own peak would hide the overhead."""
    graph, latent = build_tiny_graph("FLUX.1 dev"), torch.zeros(1, 16, 512, 512)
    model, _ = stub_diffusion_model(graph.model)

    def measure_peak_bytes(model):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            graph.sample_with_ksampler(model, latent=latent, cfg=1, steps=16)
        events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0))

    assert 0 < measure_peak_bytes(apply_ddit_loader(model)) - measure_peak_bytes(model) <= 6 * latent.nbytes
