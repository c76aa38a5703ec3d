// DDiT Schedule shows only the inputs that have an effect. Hidden inputs keep their values, and are still serialized.
import { app } from "../../scripts/app.js";
import { chainCallback, findWidget } from "./graph.js";

const VISIBILITY_RULES = {
  budget: ({ mode }) => mode !== "paper",
  // Guarded mode ignores the threshold and reports that, so a saved value stays visible until it is cleared.
  threshold: ({ mode, threshold }) => mode === "paper" || (mode === "guarded" && threshold !== 0),
  quantile: ({ mode }) => mode === "paper",
  order: ({ mode }) => mode === "paper",
  floor_2p: ({ mode }) => mode === "guarded",
  floor_4p: ({ mode }) => mode === "guarded",
  manual: ({ mode }) => mode === "manual",
  front_load: ({ mode, budget }) => mode !== "paper" && budget !== 0,
  last_gap: ({ mode, budget }) => mode !== "paper" && budget !== 0,
  safe_floors: ({ mode, floor_2p, floor_4p }) => mode === "guarded" && (floor_2p !== 0 || floor_4p !== 0),
};

function updateWidgetVisibility(node) {
  const isLinked = (name) => node.inputs.some((input, slot) => input.widget?.name === name && node.isInputConnected(slot));
  // A linked value is not known until the run.
  const values = Object.fromEntries(node.widgets.map(({ name, value }) => [name, isLinked(name) ? null : value]));
  const shouldHide = ({ name }) => name in VISIBILITY_RULES && !(isLinked("mode") || isLinked(name) || VISIBILITY_RULES[name](values));
  const changedWidgets = node.widgets.filter((widget) => shouldHide(widget) !== Boolean(widget.hidden));
  if (!changedWidgets.length) return;
  for (const widget of changedWidgets) {
    const hidden = !widget.hidden;
    widget.hidden = widget.options.hidden = hidden;
    widget.computeSize = hidden ? () => [0, -4] : undefined;  // older frontends keep a hidden widget's row
  }
  node.widgets.push(node.widgets.pop());  // Nodes 2.0 watches the list, not its items
  // In older frontends it stops watching after an edit, and reads the node again only in onNodeAdded.
  if (LiteGraph.vueNodesMode && !node.getLayoutWidgets) queueMicrotask(() => node.graph?.onNodeAdded?.(node));
  node.setSize([node.size[0], node.computeSize()[1]]);
  node.setDirtyCanvas(true, true);
}

// Adds a DDiT Schedule with `values`, moves the output links of `tuner` to it, and mutes `tuner`.
export function replaceTunerWithSchedule(tuner, values) {
  const { graph } = tuner, node = LiteGraph.createNode("DDiTSchedule", "DDiT Schedule (tuned)");
  app.canvas.emitBeforeChange();
  node.pos = [tuner.pos[0] + tuner.size[0] + 20, tuner.pos[1] + tuner.size[1] - node.size[1]];
  graph.add(node);
  for (const [name, value] of Object.entries(values)) findWidget(node, name).value = value;
  updateWidgetVisibility(node);
  for (const link of [...graph.links.values()].filter((link) => link.origin_id == tuner.id && link.origin_slot === 0)) {
    const target = graph.getNodeById(link.target_id);
    if (target) node.connect(0, target, link.target_slot);
    else graph.outputs[link.target_slot].connect(node.outputs[0], node);
  }
  tuner.mode = LiteGraph.NEVER;
  app.canvas.selectItems([node]);
  app.canvas.emitAfterChange();
}

app.registerExtension({
  name: "ddit.schedule",
  nodeCreated(node) {
    if (node.comfyClass !== "DDiTSchedule") return;
    const updateNode = () => updateWidgetVisibility(node);
    for (const widget of node.widgets) chainCallback(widget, "callback", updateNode);
    for (const event of ["onConfigure", "onConnectionsChange"]) chainCallback(node, event, updateNode);
    updateNode();
  },
});
