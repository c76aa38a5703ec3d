"""DDiT Compare, DDiT Tuner and `ddit bench`."""

import itertools
import json
import re
import sys
from collections import Counter
from dataclasses import asdict
from types import SimpleNamespace

import comfy.model_management
import comfy.samplers
import folder_paths
import nodes
import pytest
import torch
from PIL import Image

from ddit_core import cli
from ddit_core.benchmark.settings import CompareSettings
from ddit_core.cli import loading

from .base_models import apply_random_lora
from .graphs import (
    PROMPT,
    apply_ddit_loader,
    build_mini_flux_graph,
    capture_inputs,
    encode_prompt,
    execute_node,
    get_simple_sigmas,
    import_pack_module,
    load_mini,
    relax_resolution_limits,
)
from .quality import build_controls
from .vaes import build_decoder_only_vae

pytestmark = pytest.mark.usefixtures("dino")
SMALL_SETTINGS = asdict(CompareSettings(count=4, width=64, height=64, steps=12, cfg=3))


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    return tmp_path / "ddit"


def build_inputs(name="mini-flux", **overrides):
    model, clip, vae = load_mini(name)
    return {
        "model": relax_resolution_limits(model),
        "clip": clip,
        "vae": vae,
        "prompts": "",
        **SMALL_SETTINGS,
        **overrides,
    }


def run_comparison(output_directory, setups, **overrides):
    execute_node("DDiTCompare", setups=setups, **build_inputs(**overrides))
    report = json.loads((max(output_directory.glob("compare_*")) / "report.json").read_text())
    return {
        row["name"]: {key: metric["value"] for key, metric in row["figures"].items()} for row in report["rows"]
    }, report


def capture_model_calls():
    return capture_inputs(load_mini("mini-flux")[0].model.diffusion_model.img_in)


def decode_latent(latent):
    """Return 8-bit levels from 0 to 1, as a comparison stores them, with the channels first."""
    image = execute_node("VAEDecode", vae=load_mini("mini-flux")[2], samples={"samples": latent})[0]
    return (image.clamp(0, 1) * 255).round().movedim(-1, 1) / 255


def compute_psnr(images, baselines):
    return float((-10 * (images - baselines).square().mean((1, 2, 3)).log10()).mean())


def sample_baseline_images(report):
    graph = build_mini_flux_graph(64, steps=SMALL_SETTINGS["steps"], cfg=SMALL_SETTINGS["cfg"])
    latents = [
        graph.sample_with_ksampler(positive=encode_prompt(case["prompt"]), seed=case["seed"])
        for case in report["cases"]
    ]
    return decode_latent(torch.cat(latents))


def test_all_contender_kinds_are_measured_consistently(output_directory):
    fast, linked = "fast floor_2p=0.9 vae=false", apply_ddit_loader(build_inputs()["model"], budget=7, floor_2p=0.9)
    contenders = execute_node("DDiTContender", model=linked, name="linked", steps=0)[0]
    heun = execute_node("KSamplerSelect", sampler_name="heun")[0]
    contenders = execute_node(
        "DDiTContender", model=build_inputs()["model"], name="heun", steps=3, sampler=heun, contenders=contenders
    )[0]
    cache = "EasyCache reuse_threshold=0.5"
    rows, report = run_comparison(output_directory, f"off\n{fast}\nsteps=4\n{cache}", contenders=contenders)
    trace = build_mini_flux_graph(64, steps=12, cfg=3).sample_with_trace(linked)[1]
    speed = {name: row["speedup_in_evaluations"] for name, row in rows.items()}
    assert (speed["stock"], speed["off"], speed["steps=4"], speed["heun"]) == (1, 1, 3, 12 / 5)
    assert speed[fast] == speed["linked"] == pytest.approx(trace.speedup) and trace.counts["2p"]
    baselines = sample_baseline_images(report)
    control_psnrs = [compute_psnr(control, baselines) for control in build_controls(baselines).values()]
    assert speed[cache] > 1.1 and rows[cache]["psnr"] > 26 > max(control_psnrs)
    assert (rows["off"]["psnr"], rows["off"]["excess_distance"]) == (100, 0) and rows["off"]["reference_distance"] == 0
    assert report["stock_distances"]["reference_distance"] > report["stock_distances"]["excess_distance"] / 2 > 0
    assert rows["steps=4"]["psnr"] < rows[fast]["psnr"] == rows["linked"]["psnr"]
    assert 0 < rows["steps=4"]["ssim"] < 1 and 0 < rows["steps=4"]["dino_similarity"] < 1
    assert all(row["seconds"] > 0 and row["peak_gib"] > 0 for row in rows.values())
    files = {path.name for path in (output_directory / "compare_00001").iterdir()}
    assert files == {"report.json", "plot.png", "sheet.png", "signals.png", "blind-test.html", "report.html"}


def test_stored_keys_are_stable(output_directory):
    _, report = run_comparison(output_directory, "steps=2", count=2, steps=3)
    assert list(report) == ["machine", "settings", "cases", "rows", "stock_distances", "notes"]
    assert list(report["settings"]) == [
        "count", "width", "height", "frames", "seed", "steps", "cfg", "sampler_name", "scheduler", "negative",
    ]  # fmt: skip
    assert list(report["cases"][0]) == ["prompt", "seed"]
    assert list(row := report["rows"][1]) == ["name", "family", "figures", "calls", "signal"]
    assert row["figures"].keys() == {
        "speedup", "speedup_in_evaluations", "seconds", "peak_gib", "psnr", "ssim", "sharpness", "dino_similarity",
    }  # fmt: skip
    assert all(list(metric) == ["value", "error", "parts"] for metric in row["figures"].values())
    report_data, blind_data = (
        json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])
        for path in (output_directory / "compare_00001" / name for name in ("report.html", "blind-test.html"))
    )
    assert report_data.keys() == {
        "recommendation", "verdicts", "rivals", "settings", "tables", "plot", "prompts", "pictures", "blindTest",
    }  # fmt: skip
    assert list(blind_data) == ["test", "pairs", "media"]
    assert blind_data["pairs"][1] == {**report["cases"][1], "setup": "steps=2", "stock": 2, "other": 3}


def test_every_setup_line_key_is_accepted(output_directory):
    line = "guarded budget=5 threshold=0 quantile=0.5 order=2 floor_2p=0.9 floor_4p=1 front_load=2 last_gap=0.5"
    line += " safe_floors=true pinned=true adapter=built-in vae=false steps=8 sampler_name=euler scheduler=simple"
    assert list(run_comparison(output_directory, line, count=1, steps=2)[0]) == ["stock", line]


def test_edits_are_scored_against_ground_truth(output_directory):
    rows, _ = run_comparison(output_directory, "steps=2", name="mini-edit", count=2, steps=3)
    assert rows["stock"]["kept_psnr_change"] == 0 and rows["steps=2"]["edit_right"] in (0, 50, 100)
    expected_change = rows["steps=2"]["kept_psnr"] - rows["stock"]["kept_psnr"]
    assert rows["steps=2"]["kept_psnr_change"] == pytest.approx(expected_change) and expected_change


def test_cancelled_comparison_resumes_and_changed_model_invalidates_cache(output_directory):
    def cancel_run(module, args):
        if len(calls) > 35:
            raise comfy.model_management.InterruptProcessingException

    network = load_mini("mini-flux")[0].model.diffusion_model
    with capture_model_calls() as calls, network.register_forward_pre_hook(cancel_run):
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            run_comparison(output_directory, "steps=3", count=3)
        assert not network.double_blocks[-1].img_mlp[2]._forward_pre_hooks
    warmup_calls, case_calls = 2 + 3, 12 + 3
    for overrides, expected in (
        ({}, case_calls),
        ({}, 0),
        ({"model": apply_random_lora(build_inputs()["model"])}, 3 * case_calls),
    ):
        with capture_model_calls() as calls:
            run_comparison(output_directory, "steps=3", count=3, **overrides)
        assert len(calls) == warmup_calls + expected
    assert len(list(output_directory.glob("compare_*"))) == 3


@pytest.mark.parametrize("corrupt", [lambda data: data[:-50], lambda data: data[:-50] + b"x" * 50])
def test_corrupt_cache_file_is_recreated(corrupt, output_directory):
    def measure_psnr():
        return run_comparison(output_directory, "steps=2", count=1, steps=3)[0]["steps=2"]["psnr"]

    expected_psnr, files = measure_psnr(), list(output_directory.glob("cache/*/*.safetensors"))
    for is_warmup in (False, True):
        for path in (path for path in files if (path.stem == "warm-up") == is_warmup):
            path.write_bytes(corrupt(path.read_bytes()))
        with capture_model_calls() as calls:
            assert measure_psnr() == expected_psnr
        assert len(calls) == (2 + 2) + (3 + 2)


def test_cached_image_is_read_once_for_scoring(output_directory, monkeypatch):
    cache = import_pack_module("benchmark.cache")
    reads, read_entry = [], cache._read_entry
    monkeypatch.setattr(cache, "_read_entry", lambda *args: reads.append(args) or read_entry(*args))
    run_comparison(output_directory, "steps=2", count=1, steps=3)
    image_paths = [path for path, part in reads if part == "tensor" and path.parent.name != "features"]
    assert max(Counter(image_paths).values()) == 3  # for the scores, the report and the blind test


def test_failing_contender_is_reported_and_skipped(output_directory):
    broken = comfy.samplers.KSAMPLER(lambda *args, **kwargs: 1 / 0)
    contenders = execute_node("DDiTContender", model=build_inputs()["model"], name="broken", steps=0, sampler=broken)[0]
    rows, report = run_comparison(output_directory, "steps=3", contenders=contenders, count=1)
    assert list(rows) == ["stock", "steps=3"] and "broken failed: ZeroDivisionError" in report["notes"][0]
    assert (
        "No set-up ran"
        in execute_node("DDiTCompare", setups="", contenders=contenders, **build_inputs(count=1, steps=2))[2]
    )


def test_duplicate_contender_name_gets_suffix(output_directory):
    contenders = execute_node("DDiTContender", model=build_inputs()["model"], name="steps=2", steps=3)[0]
    assert list(run_comparison(output_directory, "steps=2", contenders=contenders, count=1)[0]) == [
        "stock",
        "steps=2",
        "steps=2 (2)",
    ]


def sample_two_passes(graph, first_sigmas, second_sigmas):
    """Build the two-pass method from ComfyUI's nodes, as an independent reference for seed 1."""
    vae, sampler = load_mini("mini-flux")[2], execute_node("KSamplerSelect", sampler_name="euler")[0]
    guider = execute_node(
        "CFGGuider", model=graph.model, positive=graph.positive, negative=graph.negative, cfg=graph.cfg
    )[0]

    def sample_denoised(latent, sigmas, seed):
        noise = execute_node("RandomNoise", noise_seed=seed)[0]
        inputs = {"noise": noise, "guider": guider, "sampler": sampler, "sigmas": sigmas, "latent_image": latent}
        return execute_node("SamplerCustomAdvanced", **inputs)[1]

    first_pass = sample_denoised({"samples": torch.zeros(1, 16, 4, 4)}, first_sigmas, seed=1)
    image = execute_node("VAEDecode", vae=vae, samples=first_pass)[0]
    image = execute_node("ImageScaleBy", image=image, upscale_method="lanczos", scale_by=2)[0]
    return sample_denoised(execute_node("VAEEncode", vae=vae, pixels=image)[0], second_sigmas, seed=2)["samples"]


def test_vae_cost_is_equal_for_ddit_and_two_pass(output_directory):
    two_pass_lines = ["two-pass steps=6 then=0.6,0.2", "Two-Pass steps=8 stop=6 upscale=LANCZOS"]
    rows, _ = run_comparison(
        output_directory,
        "\n".join(["draft", "draft vae=false", *two_pass_lines]),
        steps=20,
        count=1,
        prompts=PROMPT,
        seed=1,
    )
    cost = {name: 20 / row["speedup_in_evaluations"] for name, row in rows.items()}
    assert [cost[name] for name in ("draft", *two_pass_lines)] == pytest.approx([6 * 0.29 + 0.3 + 2] * 3)
    assert cost["draft vae=false"] > 4.5
    # A second pass draws other noise than the baseline, so no lower bound on its PSNR separates it from a flat color.
    graph = build_mini_flux_graph(64, steps=20, cfg=3)
    baseline, sigmas = decode_latent(graph.sample_with_ksampler()), get_simple_sigmas(graph.model, 8)
    schedules = [(get_simple_sigmas(graph.model, 6), torch.tensor([0.6, 0.2, 0])), (sigmas[:7], sigmas[6:])]
    for name, schedule in zip(two_pass_lines, schedules, strict=True):
        image = decode_latent(sample_two_passes(graph, *schedule))
        expected_psnr = pytest.approx(compute_psnr(image, baseline), abs=0.01)
        assert rows[name]["psnr"] == expected_psnr
        assert all(compute_psnr(control, baseline) != expected_psnr for control in build_controls(image).values())


def test_comparison_runs_with_decoder_only_vae(output_directory, caplog):
    rows, _ = run_comparison(output_directory, "draft", vae=build_decoder_only_vae(), count=1)
    assert rows["draft"]["speedup_in_evaluations"] > 2 and "measured without the VAE" in caplog.text


def test_ddit_is_paired_with_nearest_speed_in_each_family():
    table = execute_node("DDiTCompare", setups="fast\nsteps=2\nsteps=5", **build_inputs())[2]
    assert (
        re.search(r"\| fast \| steps=5 \| [\d.]+( \| -?\d+ ± \d+){2} \|$", table, re.M)
        and "fast | steps=2" not in table
    )


def test_references_load_from_input_subdirectory(output_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    (directory := tmp_path / "my images").mkdir()
    with pytest.raises(RuntimeError, match="holds 0 images"):
        run_comparison(output_directory, "steps=2", references="my images")
    for index in range(16):
        Image.new("L" if index % 2 else "RGBA", (40 + index, 30), 9 * index).save(directory / f"{index}.PNG")
    (directory / "._0.png").write_text("macOS leaves these")
    custom = run_comparison(output_directory, "steps=2", references=' "my images" ')[1]["stock_distances"]
    scenes = run_comparison(output_directory, "steps=2")[1]["stock_distances"]
    assert custom["reference_distance"] > 1.2 * scenes["reference_distance"]
    (directory / "3.PNG").write_text("cut")
    for name, message in (("my images", "3.PNG"), ("..", "must be in"), ("other", "no folder")):
        with capture_model_calls() as calls, pytest.raises(RuntimeError, match=message):
            run_comparison(output_directory, "steps=2", references=name)
        assert len(calls) <= 2


def test_video_comparison_measures_frame_change(output_directory):
    rows, _ = run_comparison(output_directory, "steps=2", name="mini-wan", count=1, frames=5, steps=4)
    assert rows["steps=2"]["speedup_in_evaluations"] == 2 and rows["steps=2"]["frame_change"] > 0


def test_setup_lines_ignore_case_and_separators(output_directory, monkeypatch):
    text = "\ufefffast budget=5 steps=10\r\n\r\n  FAST,\tBudget = 5,\xa0STEPS =10 \r\n"
    text += "ShiftNode shift=2 steps=3\nShift The Noise: shift = 2, steps = 3"
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "ShiftNode", nodes.NODE_CLASS_MAPPINGS["ModelSamplingAuraFlow"])
    monkeypatch.setitem(nodes.NODE_DISPLAY_NAME_MAPPINGS, "ShiftNode", "Shift the noise")
    rows, _ = run_comparison(output_directory, text, count=1, prompts="\ufeffred ring\r\n\r\n")
    _, canonical, typed, by_id, by_title = rows.values()
    assert canonical["psnr"] == typed["psnr"] and canonical["speedup_in_evaluations"] > 2.3
    assert by_id["psnr"] == by_title["psnr"] < 100


@pytest.mark.parametrize(
    ("setups", "message"),
    [
        ("", "nothing to compare"),
        ("fastest", "fastest is neither a preset nor"),
        ("SaveImage", "SaveImage is neither"),
        ("fast budget=many", "budget must be a number"),
        ("fast budget 5", "fast budget 5 is neither"),
        ("balanced, fast", "one set-up per line"),
        ("balancd", "Did you mean balanced"),
        ("fast budget=nan", "budget must be between"),
        ("fast manual=1xp", "has no setting manual"),
        ("fast speed=2", "has no setting speed"),
        ("fast adapter=missing", "missing"),
        ("two-pass then=0.2,0.5", "then must fall"),
        ("steps=0", "steps must be between"),
        ("sampler_name=oiler", "sampler_name must be one of"),
        ("EasyCache reuse_threshold=9", "reuse_threshold must be between"),
        ("LoraLoaderModelOnly lora_name=../x", "lora_name"),
        ("\n".join(f"steps={n + 1}" for n in range(65)), "at most 64"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_setup_is_rejected_before_sampling(setups, message, output_directory):
    with capture_model_calls() as calls, pytest.raises(RuntimeError, match=message):
        run_comparison(output_directory, setups)
    assert len(calls) <= 2


@pytest.mark.parametrize(("missing_module", "message"), [("matplotlib", "package matplotlib"), ("", "set DDIT_DINO")])
def test_missing_scoring_dependency_fails_before_sampling(
    missing_module, message, output_directory, monkeypatch, tmp_path
):
    monkeypatch.setitem(sys.modules, missing_module, None) if missing_module else monkeypatch.setenv(
        "DDIT_DINO", str(tmp_path)
    )
    with capture_model_calls() as calls, pytest.raises(RuntimeError, match=message):
        run_comparison(output_directory, "fast")
    assert len(calls) <= 2


def test_tuned_schedule_meets_budget_matches_summary_and_is_cached(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # each call advances one second, on any machine
    monkeypatch.setattr(import_pack_module("benchmark.tuner"), "time", clock)
    schedule, text = execute_node("DDiTTuner", adapter="built-in", speedup=2.4, minutes=0.4, **build_inputs(count=2))
    assert int(re.search(r"Schedules tried: (\d+)", text)[1]) > 1 and "Default: " in text
    assert "Cannot tell the best found" in text or "found no better" in text
    typed = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", text)}
    graph, vae = build_mini_flux_graph(64, steps=12), load_mini("mini-flux")[2]
    latent, trace = graph.sample_with_trace(
        execute_node("DDiTLoader", model=graph.model, adapter="built-in", preset="off", schedule=schedule, vae=vae)[0]
    )
    assert 4 < trace.cost <= 5
    assert torch.equal(
        latent, graph.sample_with_ksampler(apply_ddit_loader(graph.model, vae=vae, safe_floors=True, **typed))
    )
    with capture_model_calls() as calls:  # as after a restart
        assert (
            execute_node("DDiTTuner", adapter="built-in", speedup=2.4, minutes=0.4, **build_inputs(count=2))[0]
            == schedule
        )
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"speedup": 9}, "leaves 1.3 of 12"), ({"count": 1}, "at least 2"), ({"steps": 6}, "nothing to tune")],
)
def test_tuner_rejects_infeasible_inputs(overrides, message):
    with pytest.raises(RuntimeError, match=message):
        execute_node("DDiTTuner", adapter="built-in", minutes=1, **{"speedup": 2, **build_inputs()} | overrides)


def run_bench_command(tmp_path, *options):
    cli.main(["bench", f"--out={tmp_path}", "--count=1", *options])
    return json.loads((tmp_path / "compare_00001" / "report.json").read_text())["rows"]


def test_command_runs_external_pack_and_paper_setups(tmp_path, capsys):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "__init__.py").write_text(PACK_SOURCE)
    options = ["--model=mini-flux", "--width=64", "--height=64", "--steps=6", "--cfg=1", f"--pack={tmp_path / 'pack'}"]
    rows = run_bench_command(tmp_path, "--paper", *options, "Stride every=2")
    assert rows[1]["figures"]["speedup_in_evaluations"]["value"] == 2
    assert sum(bool(row["signal"]) for row in rows if row["name"].startswith("paper")) == 13
    assert "| Stride every=2 | " in capsys.readouterr().out


@pytest.mark.parametrize("name", loading.RANDOM_MODELS)
def test_command_times_random_model_with_pinned_schedule(name, tmp_path, monkeypatch, capsys):
    mini_name, overrides, _ = loading.RANDOM_MODELS[name]
    tiny = {"depth": 1, "depth_single_blocks": 1, "context_in_dim": 4096, "vec_in_dim": 768, "num_layers": 1}
    monkeypatch.setitem(
        loading.RANDOM_MODELS, name, (mini_name, {key: tiny[key] for key in tiny.keys() & overrides}, 4)
    )
    size = ["--width=64", "--height=64", "--frames=1", "--steps=10", "--cfg=1"]
    rows = run_bench_command(tmp_path, f"--model={name}", *size, "manual manual=1x2p,1xp")
    assert {kind: count for kind, (count, _) in rows[1]["calls"].items()} == {"2p": 5, "p": 5}
    assert "psnr" not in rows[1]["figures"] and "5 x 2p" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "multiplier"), [("mini-flux", 1), ("mini-wan", 1000)])
def test_shift_option_keeps_timestep_multiplier(name, multiplier):
    sampling = loading.load_models(name, [], fp8=False, shift=5)[0].get_model_object("model_sampling")
    assert sampling.percent_to_sigma(0.5) == pytest.approx(5 / 6) and sampling.timestep(torch.ones(())) == multiplier


PACK_SOURCE = """
import comfy.samplers
from comfy.k_diffusion.sampling import sample_euler

class Stride:
    RETURN_TYPES, FUNCTION = ("SAMPLER",), "create_sampler"
    INPUT_TYPES = classmethod(lambda cls: {"required": {"every": ("INT", {"default": 1})}})

    def create_sampler(self, every):
        sample = lambda model, x, sigmas, **kwargs: sample_euler(model, x, sigmas[::every], **kwargs)
        return (comfy.samplers.KSAMPLER(sample),)

NODE_CLASS_MAPPINGS = {"Stride": Stride}
"""
