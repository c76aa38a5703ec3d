"""The nodes' panels and widgets in ComfyUI's frontend, with each of its two node renderers."""

import json
import re

import pytest
from playwright.sync_api import expect

from .frontend import Frontend, format_node_query, load_template

SPEEDUP_HEADLINE = re.compile(r"About \d+\.\dx faster \(fast\)")
TINY_SIZE = {0: 64, 1: 64}
IS_LEGIBLE_SCRIPT = """(panel) => {
  const node = [...app.canvas.graph.nodes].find((node) => node.widgets?.some((widget) => widget.element === panel));
  const text = panel.firstChild.getBoundingClientRect(), box = panel.closest("[data-node-id]");
  const { scale, offset } = app.canvas.ds, top = app.canvas.canvas.getBoundingClientRect().top;
  const bottom = box ? panel.getBoundingClientRect().bottom : top + (node.pos[1] + node.size[1] + offset[1]) * scale;
  const [red] = getComputedStyle(panel).color.match(/\\d+/g);
  const dark = app.extensionManager.setting.get("Comfy.ColorPalette") == "dark";
  return text.bottom <= bottom + 1 && panel.scrollWidth <= panel.clientWidth + 1 && dark === red > 128;
}"""


@pytest.fixture(scope="module", params=["canvas", "Nodes 2.0"])
def shared_frontend(request, browser, server):
    frontend = Frontend(browser, server.url, **{"Comfy.VueNodes.Enabled": request.param != "canvas"})
    yield frontend
    frontend.page.close()


@pytest.fixture
def frontend(shared_frontend):
    yield shared_frontend
    assert not [error for error in shared_frontend.errors if "ComfyUI-DDiT" in error]


def load_demo(frontend, steps=12):
    overrides = {
        "DDiTLoader": {1: "fast"},
        "DDiTSampler": {2: steps, 3: 1, 7: "balanced"},
        "EmptySD3LatentImage": TINY_SIZE,
    }
    frontend.load_workflow(load_template("DDiT image demo", **overrides))
    return frontend.find_panel("DDiTLoader")


def assert_legible(frontend, node_type):
    for theme in ("light", "dark"):
        frontend.set_setting("Comfy.ColorPalette", theme)
        frontend.page.wait_for_function(IS_LEGIBLE_SCRIPT, arg=frontend.find_panel(node_type).element_handle())


def test_panel_is_legible_and_survives_undo_tab_switch_and_reload(frontend):
    loader = load_demo(frontend)
    expect(loader).to_have_text("The result shows here after a run.")
    frontend.run_workflow()
    expect(loader).to_contain_text(re.compile(SPEEDUP_HEADLINE.pattern + r"\d+ in full detail\d+ skipped"))
    expect(frontend.find_panel("DDiTSampler").locator("[data-kind]")).to_have_count(12)
    frontend.set_widgets("DDiTSampler", steps=4)
    frontend.set_widgets("DDiTLoader", preset="balanced")
    frontend.run_workflow()
    reason = re.compile("^Ran as stockA run of 6 steps or fewer has none to spare")
    expect(loader).to_have_text(reason)
    assert_legible(frontend, "DDiTLoader")

    frontend.set_widgets("DDiTSampler", seed=1)
    frontend.execute_command("Comfy.Undo")
    frontend.page.wait_for_function(f"() => {format_node_query('DDiTSampler')}?.widgets[0].value == 7")
    expect(frontend.find_panel("DDiTLoader")).to_have_text(reason)
    filename = frontend.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")
    frontend.load_workflow(load_template("DDiT video demo"))
    expect(frontend.find_panel("DDiTLoader")).to_have_text("The result shows here after a run.")
    frontend.page.locator(".workflow-tab").get_by_text(filename, exact=True).click()
    frontend.page.wait_for_function(f"() => {format_node_query('EmptySD3LatentImage')}")
    expect(frontend.find_panel("DDiTLoader")).to_have_text(reason)
    initial_inputs = frontend.get_queued_inputs()
    frontend.reload_page()
    expect(frontend.find_panel("DDiTLoader")).to_have_text(reason)
    assert frontend.get_queued_inputs() == initial_inputs and "result" not in json.dumps(
        list(map(list, initial_inputs.values()))
    )


def test_panel_height_is_not_serialized(frontend):
    loader, height_script = (
        load_demo(frontend),
        "app.graph.serialize().nodes.find((node) => node.type == 'DDiTLoader').size[1]",
    )
    expect(loader).to_contain_text("shows here")
    frontend.wait_for_timers()
    initial_height = frontend.page.evaluate(height_script)
    frontend.run_workflow()
    expect(loader).to_contain_text(SPEEDUP_HEADLINE)
    assert_legible(frontend, "DDiTLoader")
    assert (
        frontend.page.evaluate(height_script)
        == pytest.approx(initial_height)
        != frontend.page.evaluate(f"{format_node_query('DDiTLoader')}.size[1]")
    )


def test_panel_reports_cancellation(frontend):
    def cancel_run():
        expect(loader.locator("[data-kind]").first).to_be_attached()
        frontend.execute_command("Comfy.Interrupt")

    # Paper mode skips no step, so the run lasts longer than the test's timeouts.
    frontend.load_workflow(
        load_template("DDiT paper set-up", DDiTSampler={2: 10_000}, EmptySD3LatentImage={0: 320, 1: 320})
    )
    loader = frontend.find_panel("DDiTLoader")
    frontend.run_workflow(cancel_run)
    expect(loader).to_contain_text(re.compile(r"^Cancelled after step \d+ of 10000"))


def test_bypassed_loader_is_reported_and_samples_as_baseline(frontend):
    loader = load_demo(frontend)
    frontend.run_workflow()
    expect(loader).to_contain_text(SPEEDUP_HEADLINE)
    frontend.select_nodes("DDiTLoader")
    frontend.execute_command("Comfy.Canvas.ToggleSelectedNodes.Bypass")
    expect(loader).to_have_text("Bypassed: this node does nothing.")
    frontend.run_workflow()
    expect(frontend.find_panel("DDiTSampler")).to_have_text("Ran as stockNo DDiT Loader is active.")
    frontend.execute_command("Comfy.Canvas.ToggleSelectedNodes.Bypass")
    expect(loader).to_have_text("Not used in the last run.")


def test_loader_in_subgraph_reports_executed_and_cached_samplers(frontend):
    overrides = {"DDiTSampler": {2: 10, 3: 1}, "EmptySD3LatentImage": TINY_SIZE, "DDiTSchedule": {0: "guarded", 1: 5}}
    frontend.load_workflow(load_template("DDiT paper set-up", **overrides))
    frontend.select_nodes("DDiTLoader")
    frontend.execute_command("Comfy.Graph.ConvertToSubgraph")
    frontend.run_workflow()
    frontend.edit_graph("app.graph.getNodeById(12).widgets[0].value = 'a red ring'")
    frontend.run_workflow()
    frontend.page.evaluate("app.canvas.openSubgraph(app.graph.nodes.find((node) => node.subgraph).subgraph)")
    loader = frontend.find_panel("DDiTLoader")
    expect(loader.locator(".ddit-secondary")).to_have_text(["DDiT Sampler #7", "DDiT Sampler #13"])
    expect(loader.locator("[data-kind]")).to_have_count(20)
    assert_legible(frontend, "DDiTLoader")


def test_side_panel_lists_only_inputs(frontend):
    load_demo(frontend)
    frontend.select_nodes("DDiTLoader")
    if not (toggle := frontend.page.get_by_role("button", name="Toggle properties panel")).count():
        pytest.skip("This frontend has no side panel")
    toggle.click()
    side_panel = frontend.page.get_by_test_id("properties-panel")
    expect(side_panel).to_contain_text("preset")
    assert "result" not in side_panel.inner_text() and not side_panel.locator("canvas, .ddit-panel").count()
    toggle.first.click()


def test_schedule_hides_inactive_widgets_and_keeps_their_values(frontend):
    def expect_visible_widgets(names):
        script = f"""(names) => {{
          const node = {format_node_query("DDiTSchedule")};
          const box = document.querySelector(`[data-node-id="${{node.id}}"]`);
          const isVisible = ({{ name, hidden }}) => (
            box ? new RegExp(`^${{name}}$`, "m").test(box.innerText) : !hidden
          );
          return node.widgets.filter(isVisible).map(({{ name }}) => name).join(" ") == names;
        }}"""
        frontend.page.wait_for_function(script, arg=names)

    frontend.load_workflow(load_template("DDiT paper set-up"))
    expect_visible_widgets("mode threshold quantile order")
    initial_inputs = frontend.get_queued_inputs()["2"]
    frontend.set_widgets("DDiTSchedule", mode="manual")
    expect_visible_widgets("mode budget manual")
    frontend.set_widgets("DDiTSchedule", mode="guarded", budget=9)
    expect_visible_widgets("mode budget threshold floor_2p floor_4p front_load last_gap")  # the template sets one
    frontend.set_widgets("DDiTSchedule", threshold=0)
    expect_visible_widgets("mode budget floor_2p floor_4p front_load last_gap")
    assert (
        frontend.get_queued_inputs()["2"] == initial_inputs | {"mode": "guarded", "budget": 9, "threshold": 0}
        and len(initial_inputs) == 11
    )
    frontend.set_widgets("DDiTSchedule", mode="paper")
    expect_visible_widgets("mode threshold quantile order")


def test_comparison_pages_open_from_panel_after_reload(frontend):
    frontend.load_workflow(load_template("DDiT compare", DDiTCompare={1: "steps=2", 2: 1, 3: 64, 4: 64, 7: 4, 8: 1}))
    frontend.run_workflow()
    expect(frontend.find_panel("DDiTCompare")).to_contain_text("Quality: cannot tell with 1 prompt")
    assert_legible(frontend, "DDiTCompare")
    frontend.page.request.post(f"{frontend.page.url.split('#')[0]}history", data={"clear": True})  # as a restart does
    frontend.reload_page()
    expect(frontend.find_panel("DDiTCompare")).to_contain_text("An earlier result")
    for button, heading in (("Open report", "no set-up is shown"), ("Blind test", "Which looks better?")):
        with frontend.page.expect_popup() as popup:
            frontend.find_panel("DDiTCompare").get_by_text(button).click()
        expect(popup.value.locator("h1").first).to_contain_text(heading)
        popup.value.wait_for_function("() => document.images[0].naturalWidth == 64")
        popup.value.close()


def test_button_replaces_tuner_with_tuned_schedule(frontend, server):
    tuner_values = {2: 2, 3: 0.05, 4: 2, 5: 64, 6: 64, 9: 10, 10: 1}
    frontend.load_workflow(
        load_template("DDiT tune", DDiTTuner=tuner_values, EmptySD3LatentImage=TINY_SIZE, KSampler={2: 10})
    )
    frontend.run_workflow()
    cards = server.fetch_route("ddit/cards", workflow=frontend.page.evaluate("app.graph.id")).json()["cards"]
    frontend.find_panel("DDiTTuner").get_by_text("Keep as DDiT Schedule").click()
    frontend.reload_page()
    inputs = frontend.get_queued_inputs()
    assert "2" not in inputs and inputs[inputs["3"]["schedule"][0]].items() >= cards[0]["schedule"].items()
    assert frontend.run_workflow()["completed"]
    expect(frontend.find_panel("DDiTLoader")).to_contain_text(cards[1]["headline"].replace("tuned", "guarded"))
