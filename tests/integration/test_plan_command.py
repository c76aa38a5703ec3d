"""`ddit plan`."""

import pytest
import torch

from ddit_core.cli import main
from ddit_core.models.base import get_model_family
from tools import ROOT

from .graphs import apply_ddit_loader, get_planned_counts, stub_diffusion_model
from .tiny_models import get_unpatched_graph

HEADER = "class,steps,sampler,condition,size"


@pytest.fixture
def run_plan(tmp_path, capsys):
    def run_command(text, *options):
        (tmp_path / "list.csv").write_bytes(text.encode())
        main(["plan", str(tmp_path / "list.csv"), *options])
        return capsys.readouterr().out

    return run_command


@pytest.mark.parametrize("preset", ["balanced", "fast"])
@pytest.mark.parametrize(
    ("name", "steps", "sampler", "size"),
    [
        ("FLUX.1 dev", 28, "euler", (1024, 1024, 1)),
        ("FLUX.1 dev", 20, "heun", (512, 512, 1)),
        ("FLUX.2", 40, "euler_ancestral", (1024, 768, 1)),
        ("Wan T2V", 30, "uni_pc", (832, 480, 9)),
    ],
)
def test_dry_run_matches_a_real_run(run_plan, name, steps, sampler, size, preset):
    graph = get_unpatched_graph(name)
    row = f"{type(graph.model.model).__name__},{steps},{sampler},no,{'x'.join(map(str, size))}"
    model, _ = stub_diffusion_model(apply_ddit_loader(graph.model, preset))
    latent = torch.zeros(get_model_family(graph.model).get_latent_size(*size))
    _, trace = graph.sample_with_trace(model, latent=latent, steps=steps, sampler_name=sampler, cfg=1)
    counts = ", ".join(f"{count} at {kind}" for kind, count in get_planned_counts(trace).items() if kind.endswith("p"))
    speedup = trace.baseline_cost / (trace.cost + trace.saved_count)
    assert f"{speedup:.2f}x  {counts}" in run_plan(f"{HEADER}\n{row}", "--preset", preset)


def test_totals_are_weighted_by_usage(run_plan):
    rows = ["Flux,4,euler,no,1024x1024,1", "Newer*,8,euler,no,1024x1024,6", "SDXL,30,euler,no,1024x1024,1"]
    rows.append("Newer,8+3,euler,yes,640x360x9 + 1280x720x9,2")
    lines = run_plan("\n".join([f"{HEADER},usage", *rows])).splitlines()
    assert "unlisted flow model" in lines[1] and "not sampled as a flow" in lines[2]
    assert "1.11x  6 at p + stock" in lines[3]
    assert lines[-1] == "balanced, by usage: 80.0% sped up, 60.0% by 1.33x or more, 0.0% with large patches."


def test_spreadsheet_csv_dialect_is_accepted(run_plan):
    csv_text = "\ufeff\r\n Name ;Host Class;STEPS;Sampler;Image condition;Size\r\n\r\n"
    csv_text += "a; wan21 ;10 + 10;Euler;No;640 X 640 x 81;\r\n"
    assert run_plan(csv_text) == run_plan(f"name,{HEADER}\na,WAN21,10+10,euler,no,640x640x81")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column class"),
        (HEADER, "no set-ups"),
        (f"{HEADER}\n\nFlux,many,euler,no,64x64", "Line 3 .* steps must be"),
        (f"{HEADER}\nFlux,20,euler,no,big", "size must be"),
        (f"{HEADER}\nFlux,20", "sampler is empty"),
        (f"{HEADER},usage\nFlux,20,euler,no,64x64,1.234", "usage must be"),
        ("x" * 2**21, "larger than"),
    ],
    ids=range(7),
)
def test_invalid_csv_is_rejected_with_its_cause(run_plan, text, message):
    with pytest.raises(SystemExit, match=message):
        run_plan(text)


def test_readme_speedups_match_the_planner(run_plan):
    readme = (ROOT / "README.md").read_text("utf-8")
    for line in run_plan((ROOT / "docs" / "popular.csv").read_text("utf-8"), "--vae").splitlines()[:-2]:
        name, speedup = line.partition("x  ")[0].rsplit(None, 1)
        row = next(row for row in readme.splitlines() if row.startswith(f"| {name} |"))
        tolerance = 0.1 if "this ComfyUI has no" in line else 0.05  # the default family has another time shift
        readme_speedup = row.split("|")[3].strip().replace("none", "1").rstrip("x")
        assert float(readme_speedup) == pytest.approx(float(speedup), abs=tolerance)


@pytest.mark.parametrize("condition", ["N/A", "n/a", "#N/A", "0", "text-to-image", "Text to Video", "t2i", "–"])  # noqa: RUF001
def test_synonyms_of_no_condition_are_accepted(run_plan, condition):
    row = f"{HEADER}\nFlux,30,euler,{{}},1024x1024"
    assert (
        run_plan(row.format(condition), "--vae")
        == run_plan(row.format("no"), "--vae")
        != run_plan(row.format("yes"), "--vae")
    )


def test_qwen_image_21_text_encoder_counts_as_a_reference(run_plan):
    row = f"{HEADER}\nQwenImage,25,euler,{{}},1024x1024"
    assert run_plan(row.format("TextEncodeQwenImage21"), "--vae") == run_plan(row.format("reference"), "--vae")


def test_unknown_word_counts_as_an_image_condition_and_is_reported(run_plan):
    row, note = f"{HEADER}\nFlux,30,euler,{{}},1024x1024", "; 'depth' counts as an image condition"
    output = run_plan(row.format("depth"), "--vae")
    assert note in output and output.replace(note, "") == run_plan(row.format("yes"), "--vae")


def test_whole_step_class_is_planned_as_baseline(run_plan):
    output = run_plan(f"{HEADER}\nMiniMaxH3Image,6,euler,no,1024x1024", "--preset", "fast")
    assert "1.00x  stock; this model predicts each whole step" in output or "this ComfyUI has no" in output
