"""Builds a contender from a set-up line, such as 'EasyCache reuse_threshold=0.5 steps=28'."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from ..adapter.directory import BUILT_IN, get_adapter_path, list_adapter_names, load_adapter_for_model
from ..ops.shapes import BASE_PATCH_SCALE
from ..planning.config import MODES, PRESETS, ScheduleConfig
from ..sampling.wrapper import apply_ddit
from ..utils.errors import DDiTError
from ..utils.options import validate_value
from .runner import Contender, Runner, validate_choices
from .setup_line import match_name, normalize_lines, normalize_name, parse_arguments, parse_setup_line
from .two_pass import TwoPass

SAMPLING_KEYS = ("steps", "sampler_name", "scheduler")  # every set-up accepts these
DDIT_KEYS: dict[str, Any] = {  # each with a value of its type
    **dict.fromkeys(("budget", "threshold", "quantile", "floor_2p", "floor_4p", "front_load", "last_gap"), 0.0),
    "order": 0,
    "safe_floors": False,
    "pinned": False,
    "adapter": "",
    "vae": True,
}
TWO_PASS = "two-pass"
METHODS = (*PRESETS, *MODES, TWO_PASS)  # any other name is a node's


def _build_ddit_contender(contender: Contender, name: str, arguments: Mapping[str, str], runner: Runner) -> Contender:
    inputs = parse_arguments(arguments, DDIT_KEYS | ({"manual": ""} if name == "manual" else {}), name)
    adapter_path = get_adapter_path(match_name(inputs.pop("adapter", BUILT_IN), list_adapter_names()))
    vae = runner.upscale_vae if inputs.pop("vae", True) else None
    inputs.setdefault("pinned", runner.vae is None)  # the forecast error of random weights is meaningless
    if name in ("paper", "manual"):
        inputs = {"mode": name, "budget": 0, **inputs}
    config = (preset := PRESETS.get(name, ScheduleConfig())) and preset.with_inputs(**inputs)
    adapter = load_adapter_for_model(contender.model, adapter_path) if adapter_path and config else None
    only_forecasts = config and config.limits.max_patch_scale == BASE_PATCH_SCALE
    family = "DDiT forecasts" if only_forecasts else "DDiT trained" if adapter_path else "DDiT"
    return replace(contender, model=apply_ddit(contender.model, config, adapter, vae), family=family)


def _find_node(name: str) -> tuple[str, Any]:
    """Return the id and the class of the MODEL or SAMPLER node whose id or display name is `name`."""
    import nodes  # ComfyUI's, which is slow to import

    classes, titles = nodes.NODE_CLASS_MAPPINGS, nodes.NODE_DISPLAY_NAME_MAPPINGS
    node_ids = [match] if (match := match_name(name, classes)) in classes else []
    node_ids = node_ids or [key for key in classes if normalize_name(titles.get(key)) == normalize_name(name)]
    node_ids = [key for key in node_ids if {"MODEL", "SAMPLER"} & set(map(str, classes[key].RETURN_TYPES[:1]))]
    if len(node_ids) > 1:
        raise DDiTError(f"Several nodes are called {name}. Write one of their ids: {', '.join(node_ids)}.")
    if not node_ids:
        similar = difflib.get_close_matches(name, [*METHODS, *classes.keys() - {name}], 1, 0.7)
        hint = " Write one set-up per line." if "," in name else f" Did you mean {similar[0]}?" if similar else ""
        raise DDiTError(f"{name} is neither a preset nor an installed node that gives a model or a sampler.{hint}")
    return node_ids[0], classes[node_ids[0]]


def _build_node_contender(contender: Contender, name: str, arguments: Mapping[str, str]) -> Contender:
    name, node_class = _find_node(name)
    schema = node_class.INPUT_TYPES()
    models, rules, values = {}, {}, {}
    for key, (input_type, *options) in (schema["required"] | schema.get("optional", {})).items():
        rule = rules[key] = dict(*options, **({"options": input_type} if isinstance(input_type, list | tuple) else {}))
        if input_type == "MODEL":
            models[key] = contender.model
        elif "default" in rule or rule.get("options"):
            default = rule["default"] if "default" in rule else rule["options"][0]
            values[key] = float(default) if input_type == "FLOAT" else default
        elif key in schema["required"]:
            raise DDiTError(f"{name} needs its input {key}, which a line of text cannot give.")
    for key, value in parse_arguments(arguments, values, name).items():
        values[key] = match_name(value, rules[key].get("options", ())) if isinstance(value, str) else value
        validate_value(key, values[key], rules[key])
    output = getattr(node_class(), node_class.FUNCTION)(**models, **values)[0]
    return replace(contender, family=name, **{node_class.RETURN_TYPES[0].lower(): output})


def _apply_part(contender: Contender, name: str, arguments: dict[str, str], runner: Runner) -> Contender:
    """Return `contender` with one part of a line applied. An empty `name` allows only SAMPLING_KEYS in `arguments`."""
    keys = [key for key in arguments if not name or match_name(key, SAMPLING_KEYS) in SAMPLING_KEYS]
    defaults = {key: getattr(runner.settings, key) for key in SAMPLING_KEYS}
    overrides = parse_arguments({key: arguments.pop(key).lower() for key in keys}, defaults, "Stock")
    contender = replace(contender, overrides=contender.overrides | overrides)
    if name == TWO_PASS:
        if not runner.upscale_vae:
            raise DDiTError("Two passes need a VAE that can encode.")
        values = parse_arguments({key: text.lower() for key, text in arguments.items()}, asdict(TwoPass()), name)
        return replace(contender, two_pass=TwoPass(**values), family=TWO_PASS)
    if name in METHODS:
        return _build_ddit_contender(contender, name, arguments, runner)
    return _build_node_contender(contender, name, arguments) if name else contender


@torch.inference_mode()
def build_contenders(lines: Iterable[str], runner: Runner) -> list[Contender]:
    contenders, baseline = [], runner.baseline
    for line in normalize_lines(lines):
        contender = replace(baseline, name=line, cache_key=f"{baseline.cache_key} {line}", family="fewer steps")
        try:
            for name, arguments in parse_setup_line(line):
                contender = _apply_part(contender, match_name(name, METHODS), arguments, runner)
            validate_choices(replace(runner.settings, **contender.overrides))
        except (DDiTError, ValueError, FileNotFoundError) as error:
            raise DDiTError(f"In the set-up {line!r}: {error}") from error
        contenders.append(contender)
    return contenders


def uses_nodes(lines: Iterable[str]) -> bool:
    names = (name for line in normalize_lines(lines) for name, _ in parse_setup_line(line))
    return any(name and match_name(name, METHODS) not in METHODS for name in names)
