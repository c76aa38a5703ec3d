"""Finds what other nodes have added to the model: accelerators, and effects that act on a range of sigmas."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..planning.config import ScheduleConfig

MAX_VISITED_OBJECTS, MAX_SEARCH_DEPTH = 50_000, 10  # they keep the search through hooks and patches to milliseconds
ACCELERATOR_PATTERN = re.compile(
    r"(tea|mag|fb|first.?block|step|db).?cache|cache.?dit|spectrum|taylor|rel_l1_thresh", re.I
)
PERCENT_PATTERN = re.compile(r"percent|^(start|end|stop)(_at)?$", re.I)
SIGMA_PATTERN = re.compile(r"sigma|timestep|(^|_)(start|end)_t$", re.I)


def find_other_accelerator(model_options: dict[str, Any]) -> str | None:
    """Return the name of an option or a wrapper in `model_options` that belongs to a pack that skips steps."""
    options, wrapper = model_options["transformer_options"], model_options.get("model_function_wrapper")
    names = [*model_options, *options, *(key for wrappers in options.get("wrappers", {}).values() for key in wrappers)]
    names.append(getattr(wrapper, "__qualname__", type(wrapper).__name__).partition(".")[0])
    return next(filter(ACCELERATOR_PATTERN.search, map(str, names)), None)


def _get_members(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the named items, closure variables or attributes of `value`, which is itself called `name`."""
    if isinstance(value, dict):
        return [(str(key), member) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return [(name if len(value) == 2 else "", member) for member in value]  # a pair may be a range
    if isinstance(value, FunctionType):
        members = []
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                members.append((key, cell.cell_contents))
        return members
    if isinstance(value, MethodType):
        return [(name, value.__self__)]
    if isinstance(value, partial):
        return [(name, value.func), *value.keywords.items()]
    if isinstance(value, Tensor | ModelPatcher | ModuleType | type | ScheduleConfig):  # our own sigmas are no range
        return []
    attributes = getattr(value, "__dict__", {}).items()
    return [(key, member) for key, member in attributes if isinstance(member, float) or not key.startswith("_")]


def _iter_named_fractions(root: Any) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each float between 0 and 1 that is reachable from `root`, breadth first."""
    queue, visited = deque([("", root, 0)]), set[int]()
    while queue and len(visited) < MAX_VISITED_OBJECTS:
        name, value, depth = queue.popleft()
        if isinstance(value, float):
            if 0 < value < 1:
                yield name, value
        elif id(value) not in visited and depth < MAX_SEARCH_DEPTH:
            visited.add(id(value))
            queue.extend((key, member, depth + 1) for key, member in _get_members(name, value))


def find_effect_changes(root: Any, sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> set[int]:
    """Return the indices of the steps on which an effect may start or end.

    ComfyUI has no declaration for a range: each hook compares sigma with its own numbers. Those are found by name in
    the closures and attributes under `root`, without calling or changing anything.
    """
    bounds = {
        percent_to_sigma(value) if PERCENT_PATTERN.search(name) else value
        for name, value in _iter_named_fractions(root)
        if PERCENT_PATTERN.search(name) or SIGMA_PATTERN.search(name)
    }
    indices = range(1, len(sigmas) - 1)  # a step that lies on a bound may round to either side of it
    return {i for i in indices if any(sigmas[i] - 1e-6 <= bound <= sigmas[i - 1] + 1e-6 for bound in bounds)}
