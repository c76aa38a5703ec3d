"""The status of sampling runs and jobs, by node. web/panel.js draws each one as a card."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import Any

import comfy.model_management
from comfy_execution.utils import get_executing_context

from ..sampling.trace import Trace, build_legend
from .graph_signature import compute_signature

MAX_RECORD_COUNT, MAX_STATUSES_PER_RECORD = 500, 3  # memory limits; a node such as a detailer samples many times


@dataclass
class NodeStatus:
    """The field names are public: they are the keys of the JSON that web/ reads and keeps in localStorage."""

    node: str = ""  # the id of the node that ran
    loader: str | None = None  # the id of a DDiT Loader that shows this status too
    is_job: bool = False  # a comparison, a tuning or a training, and not a sampling run
    total: int = 0  # the step count
    steps: list[str] = field(default_factory=list)  # the kinds of the completed steps
    headline: str = ""
    lines: list[str] = field(default_factory=list)
    state: str = "running"  # then finished, cancelled or failed
    pages: list[str] = field(default_factory=list)  # a comparison's HTML files, relative to /ddit/results
    schedule: dict[str, Any] = field(default_factory=dict)  # a tuning's result, as DDiT Schedule's inputs

    def update_fields(self, **changes: Any) -> None:
        """Apply `changes`, and notify the browser."""
        vars(self).update(changes)
        if self.node and (server := get_server()):
            server.send_sync("ddit.changed", {}, server.client_id)


# The prompt id and the statuses, by node id, signature, loader id and is_job. The oldest record is first.
_records: dict[tuple[str, str, str | None, bool], tuple[str, deque[NodeStatus]]] = {}


def get_server() -> Any:
    """Return ComfyUI's PromptServer, or None in a script or on the command line."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _get_running_items() -> list[Any]:
    """Return the queue items that are executing. Each starts with a number, a prompt id, a graph and extra data."""
    return get_server().prompt_queue.get_current_queue_volatile()[0]


@contextmanager
def publish_status(status: NodeStatus) -> Iterator[NodeStatus]:
    """Show `status` on the executing node, and set its state when the block exits."""
    if get_server() and (context := get_executing_context()):
        graph: dict = next((item[2] for item in _get_running_items() if item[1] == context.prompt_id), {})
        status.node = context.node_id
        key = (status.node, compute_signature(graph, status.node), status.loader, status.is_job)
        prompt_id, statuses = _records.pop(key, ("", deque()))
        previous_statuses = statuses if prompt_id == context.prompt_id else ()
        _records[key] = context.prompt_id, deque([*previous_statuses, status], MAX_STATUSES_PER_RECORD)
        if len(_records) > MAX_RECORD_COUNT:
            del _records[next(iter(_records))]
    status.update_fields()
    state = "failed"
    try:
        yield status
        state = "finished"
    except comfy.model_management.InterruptProcessingException:
        state = "cancelled"
        raise
    finally:
        status.update_fields(state=state)


@contextmanager
def report_run(trace: Trace, step_count: int, loader_id: str | None = None) -> Iterator[Callable[[], None]]:
    """Yield the function to call when `trace` has gained a step. The node `loader_id` shows the run too."""
    with publish_status(NodeStatus(loader=loader_id, total=step_count, headline=f"Sampling ({trace.name})")) as status:

        def add_step() -> None:
            status.steps.append(trace.steps[-1].kind)
            status.update_fields()

        yield add_step
        kinds = [] if trace.is_baseline else [step.kind for step in trace.steps]
        status.update_fields(headline=trace.headline, lines=trace.remarks, steps=kinds)


def _get_workflow_id(queue_item: Any) -> str | None:
    match queue_item[3]:
        case {"extra_pnginfo": {"workflow": {"id": str(workflow_id)}}}:
            return workflow_id
    return None


def _find_last_run(workflow_id: str | None) -> tuple[Any, str]:
    """Return the queue item and the state of the last run of `workflow_id`."""
    for item in _get_running_items():
        if _get_workflow_id(item) == workflow_id:
            return item, "running"
    for entry in reversed(get_server().prompt_queue.get_history().values()):
        if _get_workflow_id(entry["prompt"]) == workflow_id:
            return entry["prompt"], "finished" if (entry["status"] or {}).get("completed") else "stopped"
    return None, "none"


def get_workflow_status(workflow_id: str | None) -> dict[str, Any]:
    """Return the state of the last run of `workflow_id`, and the statuses of its executed and cached nodes."""
    item, state = _find_last_run(workflow_id)
    if item is None:
        return {"state": state, "cards": []}
    get_signature = cache(partial(compute_signature, item[2]))
    cards = [
        asdict(status)
        for (node_id, signature, *_), (prompt_id, statuses) in list(_records.items())
        for status in statuses
        if prompt_id == item[1] or (status.state == "finished" and signature and signature == get_signature(node_id))
    ]
    return {"state": state, "cards": [card | {"legend": build_legend(card["steps"])} for card in cards]}
