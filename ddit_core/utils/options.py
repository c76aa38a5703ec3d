"""Dataclass fields that describe a setting once, for both a node's input and a command's option."""

from dataclasses import field, fields
from typing import Any

from .errors import DDiTError


def number_field(default: float, minimum: float, maximum: float, tooltip: str, step: float = 1) -> Any:
    return field(default=default, metadata={"tooltip": tooltip, "min": minimum, "max": maximum, "step": step})


def choice_field(options: tuple[str, ...], tooltip: str) -> Any:
    return field(default=options[0], metadata={"tooltip": tooltip, "options": options})


def plain_field(default: Any, tooltip: str) -> Any:
    return field(default=default, metadata={"tooltip": tooltip})


def validate_value(name: str, value: Any, rule: Any) -> None:
    """Raise DDiTError unless the setting `name` has a `value` within the `options`, `min` and `max` of `rule`."""
    if "options" in rule and value not in rule["options"]:
        raise DDiTError(f"{name} must be one of {', '.join(map(str, rule['options']))}, not {value!r}.")
    if ("min" in rule and not value >= rule["min"]) or ("max" in rule and not value <= rule["max"]):
        raise DDiTError(f"{name} must be between {rule.get('min')} and {rule.get('max')}, not {value}.")


def validate_fields(settings: Any) -> None:
    for setting in fields(settings):
        validate_value(setting.name, getattr(settings, setting.name), setting.metadata)
