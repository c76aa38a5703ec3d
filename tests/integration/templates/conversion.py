"""Converts an official template from the frontend's workflow format to the executor's prompt format."""

import json
from dataclasses import dataclass
from importlib.resources import files

import nodes

NOTE_TYPES = {"Note", "MarkdownNote"}
WIDGET_TYPES = {"INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3"}
MUTED_MODE, BYPASSED_MODE = 2, 4
SUBGRAPH_INPUT_ID = -10  # origin_id of a link that starts at one of the subgraph's inputs
UNSET = object()


def load_workflow(template_name):
    path = files("comfyui_workflow_templates_json") / "templates" / f"{template_name}.json"
    return json.loads(path.read_text(encoding="utf-8"))


def get_subgraphs(workflow):
    return {subgraph["id"]: subgraph for subgraph in workflow.get("definitions", {}).get("subgraphs", ())}


def get_node_types(workflow):
    """Return the node types that ComfyUI must have registered to execute `workflow`."""
    subgraphs = get_subgraphs(workflow)
    node_types = {node["type"] for graph in (workflow, *subgraphs.values()) for node in graph["nodes"]}
    return node_types - {*NOTE_TYPES, "Reroute", *subgraphs}


def convert_workflow(workflow):
    """Return the prompt for `workflow`. Node ids inside a subgraph are `instance_id:node_id`, as in the frontend."""
    return dict(Scope(workflow, get_subgraphs(workflow)).convert_nodes())


def read_widget_values(node):
    if "widgets_values_named" in node:
        return dict(node["widgets_values_named"])
    input_types = nodes.NODE_CLASS_MAPPINGS[node["type"]].INPUT_TYPES()
    return dict(name_widget_values(input_types, list(node.get("widgets_values") or ())))


def name_widget_values(input_types, values, prefix=""):
    """Consume the positional `values` in the order of `input_types`. Inputs without a value get their default."""
    for name, (input_type, *rest) in (input_types.get("required", {}) | input_types.get("optional", {})).items():
        options = rest[0] if rest else {}
        is_widget = isinstance(input_type, list) or options.get("widgetType", input_type) in WIDGET_TYPES
        if not is_widget or options.get("forceInput"):
            continue
        choices = input_type if isinstance(input_type, list) else options.get("options")
        value = values.pop(0) if values else options.get("default", choices[0] if choices else None)
        if isinstance(value, dict):  # the default of a dynamic combo
            value = value["key"]
        yield prefix + name, value
        if options.get("control_after_generate", name in ("seed", "noise_seed")) and values:
            if values[0] in ("fixed", "increment", "decrement", "randomize"):
                values.pop(0)
        elif input_type == "COMFY_DYNAMICCOMBO_V3":
            selected_option = next(option for option in choices if option["key"] == value)
            yield from name_widget_values(selected_option["inputs"], values, f"{prefix}{name}.")


@dataclass
class Scope:
    """The root graph, or one instance of a subgraph."""

    graph: dict
    subgraphs: dict
    parent: "Scope | None" = None
    instance: dict | None = None  # the node in `parent` that instantiates `graph`
    id_prefix: str = ""

    def convert_nodes(self):
        for node in self.graph["nodes"]:
            if node["type"] in (*NOTE_TYPES, "Reroute") or node["mode"] in (MUTED_MODE, BYPASSED_MODE):
                continue
            if node["type"] in self.subgraphs:
                yield from self.enter_subgraph(node).convert_nodes()
                continue
            inputs = read_widget_values(node)
            for slot in node.get("inputs", ()):
                if (value := self.resolve_link(slot.get("link"))) is not UNSET:
                    inputs[slot["name"]] = value
            yield f"{self.id_prefix}{node['id']}", {"class_type": node["type"], "inputs": inputs}

    def enter_subgraph(self, node):
        return Scope(self.subgraphs[node["type"]], self.subgraphs, self, node, f"{self.id_prefix}{node['id']}:")

    def resolve_link(self, link_id):
        """Return `[node_id, output_index]`, the value of a promoted widget, or UNSET."""
        if link_id is None:
            return UNSET
        links = (
            link[:3] if isinstance(link, list) else (link["id"], link["origin_id"], link["origin_slot"])
            for link in self.graph["links"]
        )
        _, origin_id, output_index = next(link for link in links if link[0] == link_id)
        if origin_id == SUBGRAPH_INPUT_ID:
            return self.resolve_subgraph_input(self.graph["inputs"][output_index]["name"])
        origin = next(node for node in self.graph["nodes"] if node["id"] == origin_id)
        if origin["mode"] == MUTED_MODE:
            return UNSET
        if origin["mode"] == BYPASSED_MODE or origin["type"] == "Reroute":
            output_type = origin["outputs"][output_index]["type"]
            slots = (slot for slot in origin["inputs"] if {output_type, "*"} & {*slot["type"].split(",")})
            return self.resolve_link(next(slots, {}).get("link"))
        if origin["type"] in self.subgraphs:
            scope = self.enter_subgraph(origin)
            return scope.resolve_link(scope.graph["outputs"][output_index]["linkIds"][0])
        return [f"{self.id_prefix}{origin_id}", output_index]

    def resolve_subgraph_input(self, name):
        """A link into the instance overrides its promoted widget. Without either, the inner widget keeps its value."""
        link_id = next((slot.get("link") for slot in self.instance["inputs"] if slot["name"] == name), None)
        if (value := self.parent.resolve_link(link_id)) is not UNSET:
            return value
        if not (values := self.instance.get("widgets_values")):
            return UNSET
        widget_names = [slot["name"] for slot in self.graph["inputs"] if slot["type"] in WIDGET_TYPES]
        return dict(zip(widget_names, values, strict=True)).get(name, UNSET)
