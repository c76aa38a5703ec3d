"""Hashes the part of a queued graph that is upstream of a node."""

import json
from collections.abc import Collection
from graphlib import TopologicalSorter
from typing import Any

from comfy_execution.graph_utils import is_link

from ..utils.files import compute_digest

type Graph = dict[str, dict[str, Any]]  # ComfyUI's API format: the class type and the inputs, by node id


def compute_signature(graph: Graph, node_id: str, input_names: Collection[str] | None = None) -> str:
    """Return a hash of the node, or of only its `input_names`, and of the upstream nodes. Node ids do not affect it."""
    if node_id not in graph:  # another node's expansion has created it
        return ""
    if input_names is not None:
        inputs = {name: value for name, value in graph[node_id]["inputs"].items() if name in input_names}
        graph = graph | {node_id: {"class_type": "", "inputs": inputs}}
    pending, sources, digests = [node_id], dict[str, set[str]](), dict[str, str]()

    def encode_input(value: Any) -> object:
        return (digests.get(value[0]), value[1]) if is_link(value) else json.dumps(value, default=str)

    while pending:
        if (key := pending.pop()) not in sources:
            sources[key] = {value[0] for value in graph[key]["inputs"].values() if is_link(value)} & graph.keys()
            pending += sources[key]
    for key in TopologicalSorter(sources).static_order():
        encoded_inputs = sorted((name, encode_input(value)) for name, value in graph[key]["inputs"].items())
        digests[key] = compute_digest(graph[key]["class_type"], encoded_inputs)
    return digests[node_id]
