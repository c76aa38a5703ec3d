"""The templates, and workflows that 0.2.0 saved, in ComfyUI's frontend."""

import itertools
import json

import pytest

from tools.workflow import load_prompt

from .frontend import LAPTOP_VIEWPORT, Frontend, format_node_query
from .test_workflows import RELEASED_WORKFLOWS, TEMPLATES, skip_if_too_new


@pytest.fixture(scope="module")
def frontend(browser, server):
    frontend = Frontend(browser, server.url)
    yield frontend
    frontend.page.close()


def test_demo_opens_from_menu_at_legible_zoom(frontend):
    frontend.execute_command("Comfy.BrowseTemplates")
    frontend.page.get_by_text("ComfyUI-DDiT", exact=True).first.click()
    frontend.page.get_by_role("heading", name="DDiT image demo").click()
    frontend.page.wait_for_function(f"() => {format_node_query('DDiTDemoLoader')}")
    assert frontend.page.evaluate("app.canvas.ds.scale") >= 0.75


@pytest.mark.parametrize("path", [*TEMPLATES, *RELEASED_WORKFLOWS], ids=lambda path: f"{path.parent.name} {path.stem}")
def test_frontend_prompt_matches_load_prompt_and_templates_fit_laptop_viewport(path, frontend, schemas):
    skip_if_too_new(path, schemas)
    frontend.load_workflow(json.loads(path.read_text("utf-8")))
    inputs = frontend.get_queued_inputs()
    for node, entry in load_prompt(path, schemas).items():
        assert inputs[node].items() >= entry["inputs"].items()
    if path in TEMPLATES:
        boxes = frontend.page.evaluate("app.graph.nodes.map((n) => [...n.pos, n.size[0], n.collapsed ? 0 : n.size[1]])")
        width, height = (max(box[axis] + box[axis + 2] for box in boxes) for axis in (0, 1))
        zoom_to_fit = min(LAPTOP_VIEWPORT["width"] / width, LAPTOP_VIEWPORT["height"] / (height + 30))
        assert zoom_to_fit >= 0.95  # ComfyUI opens a template at 0.75 of that zoom
        for (x, y, _, node_height), (other_x, other_y, *_) in itertools.permutations(boxes, 2):
            assert not (x == other_x and y < other_y < y + node_height + 30)


@pytest.mark.parametrize(
    ("name", "node_type", "message", "expected"),
    [
        ("image demo", "DDiTSampler", "DDiT balanced: 3 at 2p", {"without_loader": "balanced"}),
        ("compare", "DDiTCompare", "Saved, with a blind test, in output/ddit/compare_00001", {"references": ""}),
        ("train an adapter", "DDiTTrainer", "Saved a.safetensors.", {"lifter_steps": 3000, "guidance": 3.5}),
    ],
)
def test_message_saved_by_0_2_0_does_not_become_input_value(name, node_type, message, expected, frontend):
    workflow = json.loads(next(path for path in RELEASED_WORKFLOWS if path.stem == f"DDiT {name}").read_text("utf-8"))
    node = next(node for node in workflow["nodes"] if node["type"] == node_type)
    node["widgets_values"] += [None] * (node_type == "DDiTSampler") + [message]
    frontend.load_workflow(workflow)
    assert frontend.get_queued_inputs()[str(node["id"])].items() >= expected.items()
