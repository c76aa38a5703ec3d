"""Validates every workflow against ComfyUI's node schemas, and runs those that use the mini models."""

import copy
import io
import json
import re

import numpy as np
import pytest
import requests
from PIL import Image, ImageColor

from ddit_core.ui.charts import STEP_KIND_COLORS
from tools import ROOT
from tools.workflow import find_node, iter_inputs, iter_widget_names, load_prompt, override_inputs

TEMPLATES = sorted((ROOT / "workflows").glob("*.json"))
RELEASED_WORKFLOWS = sorted((ROOT / "tests" / "e2e" / "stored").glob("*/*.json"))
REAL_MODEL_TEMPLATES = [path for path in TEMPLATES if "UNETLoader" in path.read_text("utf-8")]
FILENAME_INPUT = re.compile(r"(unet|vae|clip|control_net)_name\d?|image")
COMPARISON_LINE = re.compile(r"^(.+): \d+\.\dx .+ Quality: ", re.M)  # group 1 is the set-up's name
TINY_SIZE = {"width": 64, "height": 64}


def skip_if_too_new(path, schemas):
    if "H3" in path.stem and "MiniMaxH3ImageToVideo" not in schemas:
        pytest.skip("This ComfyUI has no MiniMax H3")


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_template_is_listed_with_thumbnail_and_note(path, server):
    assert path.stem in server.fetch_route("workflow_templates").json()["ComfyUI-DDiT"]
    thumbnail = server.fetch_route(f"workflow_templates/ComfyUI-DDiT/{path.stem}.jpg").content
    assert Image.open(io.BytesIO(thumbnail)).width >= 256 and "MarkdownNote" in path.read_text("utf-8")


@pytest.mark.parametrize("path", [*TEMPLATES, *RELEASED_WORKFLOWS], ids=lambda path: f"{path.parent.name} {path.stem}")
def test_workflow_matches_node_schemas(path, schemas):
    skip_if_too_new(path, schemas)
    nodes = json.loads(path.read_text("utf-8"))["nodes"]
    for node in nodes:
        if node["type"] != "MarkdownNote":
            assert len(node["widgets_values"]) <= len(list(iter_widget_names(schemas[node["type"]])))
    prompt = load_prompt(path, schemas)
    for node in prompt.values():
        schema = schemas[node["class_type"]]
        assert node["inputs"].keys() >= schema["input"]["required"].keys()
        for field, input_type, options in iter_inputs(schema):
            if isinstance(value := node["inputs"].get(field), list):
                assert schemas[prompt[value[0]]["class_type"]]["output"][value[1]] == input_type
            elif value is not None and not FILENAME_INPUT.fullmatch(field):
                choices = input_type if isinstance(input_type, list) else options.get("options", [value])
                assert value in [choice["key"] if isinstance(choice, dict) else choice for choice in choices]
                assert options.get("min", value) <= value <= options.get("max", value)


@pytest.mark.parametrize("path", REAL_MODEL_TEMPLATES, ids=lambda path: path.stem)
def test_real_model_template_connects_vae_and_links_every_file(path, schemas):
    skip_if_too_new(path, schemas)
    prompt, nodes = load_prompt(path, schemas), json.loads(path.read_text("utf-8"))["nodes"]
    loaders = [entry["inputs"] for entry in prompt.values() if entry["class_type"] == "DDiTLoader"]
    assert {tuple(inputs["vae"]) for inputs in loaders} == {(find_node(prompt, "VAELoader"), 0)}
    note = next(node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    for node in nodes:
        urls = {model["name"]: model["url"] for model in node["properties"].get("models", ())}
        assert list(urls) == [value for value in node["widgets_values"] if str(value).endswith(".safetensors")]
        assert all(f"]({url})" in note for url in urls.values())


def test_every_node_has_help_page(server, schemas):
    display_names = {name: schema["display_name"] for name, schema in schemas.items() if name.startswith("DDiT")}
    assert len(display_names) == len(list((ROOT / "web" / "docs").iterdir()))
    for name, title in display_names.items():
        response = requests.get(f"{server.url}/extensions/ComfyUI-DDiT/docs/{name}.md", timeout=60)
        assert response.text.startswith(f"# {title}")


def run_successfully(server, prompt):
    result = server.run_prompt(prompt)
    assert result.status == "success", result.error
    return result


def build_controls(image):
    """Return the negative controls for an RGB `image`: its 4x blur and its mean color."""
    return [image.reduce(factor).resize(image.size, Image.Resampling.BILINEAR) for factor in (4, image.size)]


def test_video_demo_runs(server, schemas):
    prompt = override_inputs(load_prompt("DDiT video demo", schemas), "EmptyHunyuanLatentVideo", length=5)
    assert server.fetch_images(run_successfully(server, prompt), find_node(prompt, "SaveAnimatedWEBP"))[0].n_frames == 2


def test_editing_demo_changes_color_and_keeps_backdrop(server, schemas):
    prompt = load_prompt("DDiT editing demo", schemas)
    result = run_successfully(server, prompt)
    original, edited = (
        server.fetch_images(result, find_node(prompt, node))[0].convert("RGB") for node in ("PreviewImage", "SaveImage")
    )
    original_pixels = np.asarray(original, float)
    red, navy = (
        original_pixels[..., 0] - original_pixels[..., 1] > 100,
        original_pixels[..., 2] - original_pixels[..., 0] > 30,
    )

    def compute_green_to_red_ratio(image):
        channel_means = np.asarray(image)[red].mean(0)
        return channel_means[1] / channel_means[0]

    def compute_backdrop_error(image):
        return np.median(np.abs(np.asarray(image) - original_pixels)[navy])

    assert compute_green_to_red_ratio(edited) > 0.8 > compute_green_to_red_ratio(original)
    assert compute_backdrop_error(edited) < 4 < min(map(compute_backdrop_error, build_controls(edited)))
    assert "upscaled by the VAE" in server.get_panel_text(find_node(prompt, "DDiTLoader"))


def test_paper_template_gives_each_prompt_a_different_schedule(server, schemas):
    prompt = override_inputs(load_prompt("DDiT paper set-up", schemas), "EmptySD3LatentImage", width=320, height=320)
    viewers = [key for key, node in prompt.items() if node["class_type"] == "DDiTScheduleViewer"]
    result = run_successfully(server, prompt)
    charts = np.array([server.fetch_images(result, key)[0].convert("RGB") for key in viewers])
    assert charts.shape == (2, 700, 1200, 3)
    is_large_patch_color = (charts == ImageColor.getrgb(STEP_KIND_COLORS["2p"])).all(-1)
    busy_width, plain_width = is_large_patch_color.sum(2).max(1)  # the widest row is in the patch size panel
    assert 0 < busy_width < plain_width


def test_training_template_saves_adapter(server, schemas):
    prompt = override_inputs(load_prompt("DDiT train an adapter", schemas), "EmptySD3LatentImage", **TINY_SIZE)
    prompt = override_inputs(prompt, "DDiTTrainer", steps=2, sizes="2p", batch_size=1, **TINY_SIZE)
    run_successfully(server, override_inputs(prompt, "DDiTTrainer", lifter_steps=2))
    text = server.get_panel_text(find_node(prompt, "DDiTTrainer"))
    assert "Error on unseen prompts" in text and "latent upscaler" in text.lower()
    assert (server.base_directory / "models" / "ddit" / "my-mini-flux.safetensors").is_file()


def test_comparison_runs_and_changed_contender_invalidates_cache(server, schemas):
    prompt = override_inputs(load_prompt("DDiT compare", schemas), "DDiTCompare", count=1, steps=16, **TINY_SIZE)
    prompt = override_inputs(prompt, "DDiTContender", name="<b>lazy</b>")
    result, node, cache = (
        run_successfully(server, prompt),
        find_node(prompt, "DDiTCompare"),
        server.base_directory / "output" / "ddit" / "cache",
    )
    assert "<b>lazy</b>: " in server.get_panel_text(node) and len(server.fetch_images(result, node)) == 2
    cache_entry_count = len(list(cache.iterdir()))
    run_successfully(server, override_inputs(prompt, "LazyCache", reuse_threshold=0.2001))
    assert len(list(cache.iterdir())) == cache_entry_count + 1


def load_displayed_report(server, node):
    """Return the report.json of the comparison that the panel of `node` links to."""
    (card,) = (card for card in server.fetch_route("ddit/cards").json()["cards"] if card["node"] == node)
    directory = (server.base_directory / "output" / "ddit" / card["pages"][0]).parent
    return json.loads((directory / "report.json").read_text("utf-8"))


def test_edited_prompt_file_is_read_again(server, schemas):
    file, values = (
        server.base_directory / "input" / "my prompts.txt",
        {"count": 1, "steps": 2, "setups": "steps=1", **TINY_SIZE},
    )
    prompt = override_inputs(load_prompt("DDiT compare", schemas), "DDiTCompare", prompts=file.name, **values)
    node = find_node(prompt, "DDiTCompare")
    for text, is_edited in (("a red ring", True), ("a red ring", False), ("a blue star", True)):
        if is_edited:
            file.write_text(text)
        assert (node in run_successfully(server, prompt).seconds) == is_edited
        assert COMPARISON_LINE.findall(server.get_panel_text(node)) == ["steps=1", "LazyCache"]
        assert [case["prompt"] for case in load_displayed_report(server, node)["cases"]] == [text]


def find_nodes(prompt, *class_types):
    return [node for node, entry in prompt.items() if entry["class_type"] in class_types]


def bypass_ddit(prompt):
    """Return a copy of `prompt` whose samplers run as stock, on the demo loader's model."""
    prompt = copy.deepcopy(prompt)
    for node in find_nodes(prompt, "DDiTSampler", "KSampler"):
        inputs = prompt[node]["inputs"]
        while (source := prompt[inputs["model"][0]])["class_type"] != "DDiTDemoLoader":
            inputs["model"] = source["inputs"]["model"]
        if prompt[node]["class_type"] == "DDiTSampler":
            inputs["without_loader"] = "stock"
    return prompt


def assert_closer_than_controls(image, baseline):
    """Assert that `image` differs from `baseline`, but by less than a 4x blur of `baseline` or its mean color do."""
    baseline = baseline.convert("RGB")

    def compute_mse(candidate):
        return np.square(np.asarray(candidate.convert("RGB"), float) - np.asarray(baseline, float)).mean()

    controls = build_controls(baseline)
    assert 0 < compute_mse(image) < min(map(compute_mse, controls))


@pytest.mark.parametrize(
    "path",
    [path for path in RELEASED_WORKFLOWS if "DemoLoader" in path.read_text("utf-8")],
    ids=lambda path: f"{path.parent.name} {path.stem}",
)
def test_released_workflow_runs(path, server, schemas):
    overrides = {
        "steps": 8,
        "count": 2,
        "speedup": 1.3,
        "minutes": 0.05,
        "length": 5,
        "sizes": "2p",
        "cfg": 1,
        **TINY_SIZE,
    }
    adapter_name = f"released-{path.parent.name.replace('.', '-')}"
    prompt = load_prompt(path, schemas)
    if find_nodes(prompt, "DDiTTuner"):  # at 64 px this template's prompt gives an image with no detail to compare
        overrides["text"] = "two striped red rings on wavy navy"
    for entry in prompt.values():
        entry["inputs"] |= {name: value for name, value in overrides.items() if name in entry["inputs"]}
        if entry["class_type"] == "DDiTTrainer":
            entry["inputs"] |= {"steps": 1, "lifter_steps": 1, "batch_size": 1, "name": adapter_name}
    result = run_successfully(server, prompt)
    for node in find_nodes(prompt, "DDiTLoader", "DDiTSampler"):
        assert re.match(r"About \d+\.\dx faster", server.get_panel_text(node))
    for node in find_nodes(prompt, "DDiTCompare"):
        assert COMPARISON_LINE.findall(server.get_panel_text(node)) == [
            *prompt[node]["inputs"]["setups"].splitlines(),
            "LazyCache",
        ]
    for node in find_nodes(prompt, "DDiTTuner"):
        assert "Schedules tried: " in server.get_panel_text(node)
    if find_nodes(prompt, "DDiTTrainer"):
        assert (server.base_directory / "models" / "ddit" / f"{adapter_name}.safetensors").is_file()
    if save_nodes := find_nodes(prompt, "SaveImage", "SaveAnimatedWEBP"):
        baseline_result = run_successfully(server, bypass_ddit(prompt))
        for node in save_nodes:
            assert_closer_than_controls(
                server.fetch_images(result, node)[0], server.fetch_images(baseline_result, node)[0]
            )
