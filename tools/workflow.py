"""Converts a saved workflow to the prompt that the frontend would send."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import ROOT
from .server import Prompt

WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COMFY_DYNAMICCOMBO_V3")
NOTE_TYPES = ("Note", "MarkdownNote")


def iter_inputs(schema: dict[str, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield the name, type and options of each input in `schema`, in the node's order."""
    for group in ("required", "optional"):
        for name in schema["input_order"].get(group, ()):
            input_type, *options = schema["input"][group][name]
            yield name, input_type, options[0] if options else {}


def iter_widget_names(schema: dict[str, Any]) -> Iterator[str | None]:
    """Yield the input name for each of a node's `widgets_values`, or None for a seed's control or an upload button."""
    for name, input_type, options in iter_inputs(schema):
        if isinstance(input_type, list) or input_type in WIDGET_TYPES:
            yield name
            if options.get("control_after_generate", name in ("seed", "noise_seed")):
                yield None
            if options.get("image_upload"):
                yield None


def load_prompt(name: str | Path, schemas: dict[str, Any]) -> Prompt:
    """Return the prompt for the template or file `name`. `schemas` is the server's /object_info."""
    path = name if isinstance(name, Path) else ROOT / "workflows" / f"{name}.json"
    workflow = json.loads(path.read_text(encoding="utf-8"))
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] not in NOTE_TYPES:
            values = zip(iter_widget_names(schemas[node["type"]]), node.get("widgets_values", ()), strict=False)
            inputs = {name: value for name, value in values if name}
            inputs |= {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"] is not None}
            prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


def find_node(prompt: Prompt, class_type: str) -> str:
    return next(node for node, entry in prompt.items() if entry["class_type"] == class_type)


def override_inputs(prompt: Prompt, class_type: str, **inputs: Any) -> Prompt:
    """Return a copy of `prompt` in which the first node of `class_type` has `inputs`."""
    node = find_node(prompt, class_type)
    return prompt | {node: prompt[node] | {"inputs": prompt[node]["inputs"] | inputs}}
