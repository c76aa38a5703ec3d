"""A Playwright page object for ComfyUI's frontend."""

import json

from playwright.sync_api import expect

from tools import ROOT

expect.set_options(timeout=60_000)
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
DEFAULT_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
    "Comfy.Minimap.Visible": False,
    "Comfy.VueNodes.Enabled": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # software rendering would otherwise saturate a core
}
# Turns set_value deprecation warning into a page error, whose stack shows whether this pack caused it.
REPORT_DEPRECATIONS = """{
  const warn = console.warn;
  console.warn = (...args) => /deprecated/i.test(args[0]) ? reportError(new Error(args[0])) : warn(...args);
}"""


def format_node_query(node_type):
    return f"app.canvas.graph.nodes.find((node) => node.type == {node_type!r})"


def load_template(name, **overrides):
    """Return the template `name`. `overrides` maps a node type to its new widget values, by index."""
    workflow = json.loads((ROOT / "workflows" / f"{name}.json").read_text("utf-8"))
    for node in workflow["nodes"]:
        for index, value in overrides.get(node["type"], {}).items():
            node["widgets_values"][index] = value
    return workflow


class Frontend:
    def __init__(self, browser, url, **settings):
        self.page, self.errors = browser.new_page(viewport=LAPTOP_VIEWPORT), []
        self.page.set_default_timeout(60_000)
        self.page.context.route(lambda address: not address.startswith(url), lambda route: route.abort())
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.add_init_script(REPORT_DEPRECATIONS)
        self.page.request.post(f"{url}/api/settings", data=DEFAULT_SETTINGS | settings)
        self.page.goto(url)
        self.page.wait_for_function("() => window.app?.extensionManager?.workflow?.activeWorkflow")

    def wait_for_timers(self):
        """Wait for one second on the page's clock, so that shorter timers have fired even under CPU load."""
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 1000)))")

    def reload_page(self):
        """Reload after the frontend has persisted the open workflow, and wait until it is restored."""
        workflow_id = self.page.evaluate("app.graph.id")
        self.wait_for_timers()
        self.page.reload()
        self.page.wait_for_function("(id) => window.app?.graph?.id == id", arg=workflow_id)

    def execute_command(self, name):
        self.page.evaluate("(name) => app.extensionManager.command.execute(name)", name)
        self.edit_graph("")  # records the undo step, as a key or button release does

    def set_setting(self, name, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def load_workflow(self, workflow):
        self.page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)

    def edit_graph(self, script, argument=None):
        """Evaluate `script` as one undo step. It can read `argument`."""
        wrapped = f"(argument) => {{ app.canvas.emitBeforeChange(); {script}; app.canvas.emitAfterChange() }}"
        self.page.evaluate(wrapped, argument)

    def set_widgets(self, node_type, **values):
        set_value = "if (w.name in argument) { w.value = argument[w.name]; w.callback?.(w.value) }"
        self.edit_graph(f"{format_node_query(node_type)}.widgets.slice().forEach((w) => {{ {set_value} }})", values)

    def select_nodes(self, *node_types):
        self.page.evaluate(f"() => app.canvas.selectItems([{', '.join(map(format_node_query, node_types))}])")

    def get_queued_inputs(self):
        return {node: entry["inputs"] for node, entry in self.page.evaluate("app.graphToPrompt()")["output"].items()}

    def _fetch_history(self):
        return list(self.page.evaluate("app.api.fetchApi('/history').then((response) => response.json())").values())

    def run_workflow(self, on_queued=lambda: None):
        """Click Run, call `on_queued`, and return the history's status when the run has ended."""
        entry_count = len(self._fetch_history())
        self.page.get_by_role("button", name="Run", exact=True).first.click()
        on_queued()
        for _ in range(600):
            if entries := self._fetch_history()[entry_count:]:
                return entries[0]["status"]
            self.page.wait_for_timeout(200)
        raise TimeoutError

    def find_panel(self, node_type):
        """Wait until the panel of the first node of `node_type` is attached, and return its locator."""
        element = f"{format_node_query(node_type)}?.widgets.find((widget) => widget.name == 'result').element"
        self.page.wait_for_function(
            f"() => {element}?.isConnected && ({element}.setAttribute('data-type', {node_type!r}), 1)"
        )
        return self.page.locator(f".ddit-panel[data-type={node_type}]:visible")
