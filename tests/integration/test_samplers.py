"""Every sampler and scheduler that ComfyUI lists, and other packs' samplers."""

import sys
from functools import cache
from types import SimpleNamespace

import comfy.model_patcher
import comfy.samplers
import pytest
import torch
from aiohttp import web
from comfy.k_diffusion.sampling import sample_dpmpp_2m, sample_euler, sample_euler_ancestral, sample_heun

from ddit_core.sampling.samplers import find_sampler

from .base_models import load_node_pack
from .graphs import (
    LOOSE_NMSE_LIMIT,
    STRICT_NMSE_LIMIT,
    apply_ddit_loader,
    build_batched_graph,
    build_mini_flux_graph,
    compute_gradient_rms,
    compute_normalized_mse,
    count_low_resolution_steps,
    execute_node,
    get_planned_counts,
    get_simple_sigmas,
    load_mini,
    sample_advanced,
)
from .quality import assert_similar, assert_statistic_matches

UNSUPPORTED_SAMPLERS = ("dpm_fast", "dpm_adaptive", "ddpm", "res_multistep_ancestral")
NO_SKIP_SAMPLERS = ("lcm", "euler_ancestral_cfg_pp")
ANCESTRAL_NMSE_LIMIT = 0.4  # for the two cases that reach 0.32; their blurred baselines are above 0.5
NMSE_LIMITS = {"euler_cfg_pp": LOOSE_NMSE_LIMIT, "dpm_2_ancestral": ANCESTRAL_NMSE_LIMIT}  # overrides, by sampler name
COMFYUI_SAMPLERS = tuple(comfy.samplers.KSampler.SAMPLERS)  # copied before a test loads a pack that extends the list


@cache
def sample_one_step(side, cfg=1):
    """Return a negative control: the prompt's mean image, with no detail."""
    return build_mini_flux_graph(side, steps=1, cfg=cfg).sample_with_ksampler()


def test_every_comfyui_sampler_is_classified():
    """Add a new sampler to a table in samplers.py and to docs/support.md, after reading its source."""
    functions = [name for name in vars(comfy.samplers.k_diffusion_sampling) if name.startswith("sample_")]
    # A function that ends in _RF is the flow branch of the sampler with the same stem.
    names = {*COMFYUI_SAMPLERS, *(name.removeprefix("sample_").removesuffix("_RF") for name in functions)}
    assert {name for name in names if find_sampler(name) is None} == set()
    assert find_sampler("euler_unreleased") is None


@pytest.mark.parametrize("name", COMFYUI_SAMPLERS)
def test_sampler_is_close_to_baseline(name):
    is_unsupported = name in UNSUPPORTED_SAMPLERS or ("cfg_pp" in name and "euler" not in name)
    graph = build_mini_flux_graph(64, steps=12) if is_unsupported else build_mini_flux_graph(96, steps=24)
    baseline = graph.sample_with_ksampler(sampler_name=name)
    latent, trace = graph.sample_with_trace(
        apply_ddit_loader(graph.model, budget=9, floor_4p=1, floor_2p=0.97), sampler_name=name
    )
    if is_unsupported:
        assert torch.equal(latent, baseline) and f"Ran as stock. The {name} sampler" in trace.summary
        return
    adds_noise = any(part in name for part in ("ancestral", "sde", "seeds", "sa_solver"))
    skip_kinds = {step.skip_kind for step in trace.steps} - {None}
    assert skip_kinds == (set() if name in NO_SKIP_SAMPLERS else {"left out"} if adds_noise else {"forecast"})
    assert count_low_resolution_steps(trace) and (name in NO_SKIP_SAMPLERS or trace.speedup >= 1.95)
    assert [step.index for step in trace.steps] == list(range(24))
    limit = NMSE_LIMITS.get(name, LOOSE_NMSE_LIMIT if adds_noise else STRICT_NMSE_LIMIT)
    assert_similar(latent, baseline, limit, one_step=sample_one_step(96))


@pytest.mark.parametrize(
    ("name", "cfg"),
    [("euler_cfg_pp", 0.6), ("cfgpp_ud10_ab", 0.6), ("dpmpp_2m", 1), ("heun", 1), ("uni_pc", 1), ("ab3", 1)],
)
def test_forecast_only_run_is_close_to_baseline(name, cfg):
    """With a stale unconditional prediction, a CFG++ sampler would diverge without raising."""
    if name not in COMFYUI_SAMPLERS:
        pytest.skip(f"this ComfyUI has no {name} sampler")
    graph = build_mini_flux_graph(128, steps=30, cfg=cfg)
    latent, baseline = (
        graph.sample_with_ksampler(apply_ddit_loader(graph.model, preset), sampler_name=name)
        for preset in ("faithful", "off")
    )
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT / 2, one_step=sample_one_step(128))


@pytest.mark.parametrize("name", comfy.samplers.KSampler.SCHEDULERS)
def test_scheduler_is_close_to_baseline(name):
    graph = build_mini_flux_graph(128, steps=24)
    latent, trace = graph.sample_with_trace(
        apply_ddit_loader(graph.model, budget=11, floor_4p=1, floor_2p=0.97), scheduler=name
    )
    assert trace.counts["forecast"] and trace.cost <= 11
    assert_similar(
        latent, graph.sample_with_ksampler(scheduler=name), STRICT_NMSE_LIMIT / 2, one_step=sample_one_step(128)
    )


def test_multistep_sampler_at_high_shift_beats_fewer_steps():
    graph = build_batched_graph(128, 8, steps=20, cfg=3)
    model = execute_node("ModelSamplingAuraFlow", model=graph.model, shift=8)[0]
    settings = {"sampler_name": "res_multistep", "scheduler": "beta"}
    baseline, fewer_steps = (graph.sample_with_ksampler(model, steps=steps, **settings) for steps in (20, 11))
    latent, _ = graph.sample_with_trace(model, **settings)
    assert compute_normalized_mse(latent, baseline) < compute_normalized_mse(fewer_steps, baseline)


def test_heun_summary_counts_steps_and_its_speedup_counts_calls():
    _, trace = build_mini_flux_graph(64, steps=20, cfg=7).sample_with_trace(
        apply_ddit_loader(load_mini("mini-flux")[0], "faithful"), sampler_name="heun"
    )
    assert trace.summary == "DDiT: About 2.8x faster (faithful). Steps: 14 in full detail, 6 skipped."


@pytest.mark.parametrize("name", ["heun", "heunpp2", "dpmpp_2s_ancestral"])
def test_zero_budget_evaluates_every_call_of_a_step(name):
    graph = build_mini_flux_graph(64, steps=10)
    _, trace = graph.sample_with_trace(
        apply_ddit_loader(graph.model, mode="manual", manual="1x2p", budget=0), sampler_name=name
    )
    assert trace.counts == {"2p": 10} and trace.cost > 15 * 0.29 and trace.speedup == pytest.approx(1 / 0.29)


@pytest.mark.parametrize(
    ("name", "steps", "count"),
    [pytest.param("dpmpp_3m_sde", 40, 24, marks=pytest.mark.slow), ("euler_ancestral", 30, 12)],
)
def test_stochastic_sampler_keeps_sharpness_and_composition(name, steps, count):
    graph = build_batched_graph(128, count, steps=steps, cfg=3)
    baseline, *latents = (
        graph.sample_with_ksampler(apply_ddit_loader(graph.model, preset), sampler_name=name)
        for preset in ("off", "balanced", "fast")
    )

    def decode_latent(latent):
        return execute_node("VAEDecode", vae=load_mini("mini-flux")[2], samples={"samples": latent})[0].movedim(-1, 1)

    def sum_gradient_rms(images):
        return sum(map(compute_gradient_rms, images))

    baseline_images, one_step = decode_latent(baseline), graph.sample_with_ksampler(steps=1)
    for latent in latents:
        assert_statistic_matches(sum_gradient_rms, decode_latent(latent), baseline_images, 0.03)
        assert_similar(latent, baseline, ANCESTRAL_NMSE_LIMIT, one_step=one_step)


def wrap_sampler(function, sigma_factor=1.0, has_callback=True):
    """Return `function` as a third-party sampler, which passes the model `sigma_factor` times each sigma."""

    def sample_third_party(model, x, sigmas, callback, **options):
        def call_model(x, sigma, **extra):
            return model(x, sigma * sigma_factor, **extra)

        call_model.inner_model = model.inner_model
        return function(call_model, x, sigmas, callback=callback if has_callback else None, **options)

    return comfy.samplers.KSAMPLER(sample_third_party)


def sample_28_steps(graph, sampler, preset="balanced", stop=None):
    return sample_advanced(
        graph, apply_ddit_loader(graph.model, preset), get_simple_sigmas(graph.model, 28)[:stop], sampler=sampler
    )


@cache
def sample_with_solver(stop):
    return sample_28_steps(build_mini_flux_graph(128, cfg=3), None, stop=stop)[0]


@pytest.mark.parametrize("stop", [None, 20])
@pytest.mark.parametrize("sampler", [wrap_sampler(sample_euler), wrap_sampler(sample_euler, has_callback=False)])
def test_predict_noise_wrapper_matches_sample_ddit(sampler, stop):
    graph = build_mini_flux_graph(128, cfg=3)
    latent, trace = sample_28_steps(graph, sampler, stop=stop)
    assert count_low_resolution_steps(trace) and trace.speedup > 2
    assert compute_normalized_mse(latent, sample_with_solver(stop)) < 1e-7


@pytest.mark.parametrize("function", [sample_dpmpp_2m, sample_heun])
def test_third_party_deterministic_sampler_gets_forecasts(function):
    graph = build_mini_flux_graph(128, cfg=3)
    (latent, trace), (baseline, _) = (
        sample_28_steps(graph, wrap_sampler(function), preset) for preset in ("faithful", "off")
    )
    assert trace.counts == {"p": 14, "forecast": 14}
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT / 4, one_step=sample_one_step(128, cfg=3))


def test_third_party_stochastic_sampler_gets_low_resolution_steps_in_preset_order():
    graph = build_mini_flux_graph(64)
    traces = [
        sample_28_steps(graph, wrap_sampler(sample_euler_ancestral), name)[1]
        for name in ("quality", "balanced", "fast")
    ]
    quality_count, balanced_count, fast_count = map(count_low_resolution_steps, traces)
    assert quality_count < balanced_count < fast_count
    assert all("third_party sampler may add fresh noise" in trace.summary for trace in traces)
    # On a CPU, ComfyUI 0.3.75's first draw repeats the initial noise, so fresh noise is detected one step later.
    assert not any(step.skip_kind for trace in traces for step in trace.steps[2:])


def test_sampler_that_scales_sigma_disables_low_resolution():
    graph = build_mini_flux_graph(128, cfg=3)
    (latent, trace), (baseline, _) = (
        sample_28_steps(graph, wrap_sampler(sample_euler, 0.95), name) for name in ("balanced", "off")
    )
    assert get_planned_counts(trace) == {"p": 11, "forecast": 17} and "changes the noise level" in trace.summary
    assert_similar(latent, baseline, compute_normalized_mse(sample_28_steps(graph, None, "off")[0], baseline) / 10)


def test_sampler_post_cfg_hook_receives_consistent_inputs_on_every_step():
    def sample_hooked(model, x, sigmas, extra_args, **options):
        def record_error(inputs):
            guided = torch.lerp(inputs["uncond_denoised"], inputs["cond_denoised"], inputs["cond_scale"])
            errors.append(compute_normalized_mse(guided, inputs["denoised"]))
            return inputs["denoised"]

        model_options = comfy.model_patcher.set_model_options_post_cfg_function(
            dict(extra_args["model_options"]), record_error
        )
        return sample_euler(model, x, sigmas, extra_args | {"model_options": model_options}, **options)

    errors = []
    _, trace = sample_28_steps(build_mini_flux_graph(64, cfg=2), comfy.samplers.KSAMPLER(sample_hooked))
    assert trace.counts["forecast"] and len(errors) == 28 and max(errors) < 1e-8


def build_detail_daemon(strength):
    settings = {"start": 0.2, "end": 0.8, "bias": 0.5, "exponent": 1, "start_offset": 0, "end_offset": 0, "fade": 0}
    euler, settings = comfy.samplers.sampler_object("euler"), settings | {"smooth": True, "cfg_scale_override": 0}
    return execute_node("DetailDaemonSamplerNode", sampler=euler, detail_amount=0.3 * strength, **settings)[0]


def build_lying_sigma(strength):
    euler = comfy.samplers.sampler_object("euler")
    settings = {"dishonesty_factor": -0.05 * strength, "start_percent": 0.1, "end_percent": 0.9}
    return execute_node("LyingSigmaSampler", sampler=euler, **settings)[0]


@pytest.mark.parametrize("build_sampler", [build_detail_daemon, build_lying_sigma])
def test_detail_daemon_pack_keeps_its_effect(build_sampler):
    load_node_pack("ComfyUI-Detail-Daemon")
    graph = build_batched_graph(256, 4, cfg=3)
    (enabled, trace), (disabled, _), (baseline_enabled, _), (baseline_disabled, _) = (
        sample_28_steps(graph, build_sampler(strength), preset) for preset in ("balanced", "off") for strength in (1, 0)
    )
    effect, baseline_effect = (enabled - disabled).flatten(), (baseline_enabled - baseline_disabled).flatten()
    assert trace.speedup >= 2 and 0.7 < float(effect.norm() / baseline_effect.norm()) < 1.3
    assert float(torch.cosine_similarity(effect, baseline_effect, 0)) > 0.5


@pytest.mark.parametrize("name", ["res_2m_ode", "res_3m_ode", "res_2s_ode", "deis_2m_ode", "res_2m"])
def test_res4lyf_pack_is_close_to_baseline(name, monkeypatch):
    prompt_server = SimpleNamespace(routes=web.RouteTableDef(), client_id=None, last_node_id=None, send_sync=print)
    prompt_server.send_progress_text = print
    server = SimpleNamespace(PromptServer=SimpleNamespace(instance=prompt_server))
    monkeypatch.setitem(sys.modules, "server", server)  # the pack adds routes as it loads
    load_node_pack("RES4LYF")
    graph, sampler = build_batched_graph(256, 1, cfg=3), comfy.samplers.sampler_object(name)
    (latent, trace), (baseline, _) = (sample_28_steps(graph, sampler, preset) for preset in ("balanced", "off"))
    assert trace.speedup >= 2 if name.endswith("ode") else "fresh noise" in trace.summary
    assert_similar(latent, baseline, STRICT_NMSE_LIMIT)
