// Helpers for nodes and widgets.
import { app } from "../../scripts/app.js";

const BYPASSED = 4, MUTED = 2;

export const getRootGraph = () => app.rootGraph ?? app.graph;

// Yields each node, in subgraphs too, with its execution id, such as "12:3". `inactiveMode` is "Bypassed" or "Muted"
// if the node or an enclosing subgraph is.
export function* iterateNodes(graph = getRootGraph(), idPrefix = "", parentMode = null) {
  for (const node of graph?.nodes ?? []) {
    const id = `${idPrefix}${node.id}`, inactiveMode = parentMode ?? { [BYPASSED]: "Bypassed", [MUTED]: "Muted" }[node.mode];
    yield { node, id, inactiveMode };
    if (node.subgraph) yield* iterateNodes(node.subgraph, `${id}:`, inactiveMode);
  }
}

export const findWidget = (node, name) => node.widgets?.find((widget) => widget.name === name);

// Calls `callback` after the existing `target[name]`, which ComfyUI or another pack may have set.
export function chainCallback(target, name, callback) {
  const original = target[name];
  target[name] = function (...args) {
    const result = original?.apply(this, args);
    callback(...args);
    return result;
  };
}
