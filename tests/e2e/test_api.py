"""The HTTP API of a real ComfyUI server, on which the pack's optional packages fail to import."""

import os
import re

import pytest

from tools.server import start_server
from tools.workflow import find_node, load_prompt, override_inputs

# web/results.js keeps cards in localStorage.
STORED_CARD_KEYS = {
    "node",
    "loader",
    "is_job",
    "total",
    "steps",
    "headline",
    "lines",
    "state",
    "pages",
    "schedule",
    "legend",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    stub_directory = tmp_path_factory.mktemp("packages")
    for package in ("matplotlib", "optuna", "peft", "prodigyopt"):
        (stub_directory / f"{package}.py").write_text("raise AttributeError('version conflict')")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(stub_directory), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
        with start_server(["--preview-method", "latent2rgb"], cpu=True) as running_server:
            yield running_server


@pytest.fixture
def demo_with_viewer(schemas):
    return override_inputs(load_prompt("DDiT image demo", schemas), "EmptySD3LatentImage", width=256, height=256)


@pytest.fixture
def demo(demo_with_viewer):
    return {node: entry for node, entry in demo_with_viewer.items() if entry["class_type"] != "DDiTScheduleViewer"}


def test_demo_reports_progress_previews_and_status_without_optional_packages(server, demo):
    result = server.run_prompt(demo)
    assert result.status == "success", result.error
    assert re.match(r"About \d\.\dx faster \(balanced\)", server.get_panel_text(find_node(demo, "DDiTLoader")))
    assert result.progress[find_node(demo, "DDiTSampler")] == list(range(1, 51)) and result.preview_count == 50
    assert server.fetch_images(result, find_node(demo, "SaveImage"))[0].size == (256, 256)


def test_viewer_names_missing_package(server, demo_with_viewer):
    result = server.run_prompt(demo_with_viewer)
    assert result.status == "error" and "needs the package matplotlib" in result.error
    assert "Sampling works without it" in result.error


def test_ksampler_reports_on_cached_loader_and_can_be_cancelled(server, demo):
    sampler, loader = find_node(demo, "DDiTSampler"), find_node(demo, "DDiTLoader")
    demo[sampler]["class_type"] = "KSampler"
    demo[sampler]["inputs"].pop("without_loader", None)
    assert server.run_prompt(override_inputs(demo, "KSampler", seed=8), cancel_at=2).status == "interrupted"
    assert [card["state"] for card in server.fetch_route("ddit/cards").json()["cards"]] == ["cancelled"]
    result = server.run_prompt(override_inputs(demo, "KSampler", steps=4))
    (card,) = server.fetch_route("ddit/cards").json()["cards"]
    assert card.keys() == STORED_CARD_KEYS
    assert loader not in result.seconds and server.get_panel_text(loader).startswith(
        "Ran as stock\nA run of 6 steps or fewer"
    )


def test_adapter_samples_without_optional_packages_and_trainer_names_missing_one(server, schemas, demo):
    assert (
        server.run_prompt(override_inputs(demo, "DDiTLoader", adapter="mini-flux.safetensors", preset="fast")).status
        == "success"
    )
    result = server.run_prompt(load_prompt("DDiT train an adapter", schemas))
    assert result.status == "error" and "needs the package matplotlib" in result.error
