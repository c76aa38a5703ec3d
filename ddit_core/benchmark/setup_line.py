"""Parses a set-up line, such as 'Easy Cache, reuse_threshold = 0.5 + fast steps=28'."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..utils.errors import DDiTError

MAX_LINE_LENGTH, MAX_LINE_COUNT = 2000, 64  # input limits, far above real comparisons
QUOTED_PATTERN = r"""(?<![^\s=])(?:"[^"]*"|'[^']*')"""
PLUS_PATTERN, KEY_PATTERN = r"(\s\+\s)", r"(?<![^\s,;:])([\w.-]+)\s*="
# The punctuation that word processors and CJK keyboards produce.
TO_ASCII = str.maketrans("\u201c\u201d\u2018\u2019\uff1d\uff0c", "\"\"''=,")


def normalize_lines(lines: Iterable[str]) -> list[str]:
    """Return the distinct `lines` that are not blank, with their whitespace normalized."""
    lines = list(dict.fromkeys(filter(None, (" ".join(line.replace("\ufeff", "").split()) for line in lines))))
    if len(lines) > MAX_LINE_COUNT:
        raise DDiTError(f"Compare at most {MAX_LINE_COUNT} set-ups at a time, not {len(lines)}.")
    if len(longest := max(lines, key=len, default="")) > MAX_LINE_LENGTH:
        limit = f"{MAX_LINE_LENGTH} characters"
        raise DDiTError(f"The set-up {longest[:40]!r}... is longer than {limit}. Write one per line.")
    return lines


def _split_unquoted(pattern: str, text: str) -> list[str]:
    """Return re.split(`pattern`, `text`) for a pattern with one group, ignoring matches inside quotes."""
    pieces, start = [], 0
    for match in re.finditer(f"{QUOTED_PATTERN}|{pattern}", text):
        if match[1]:
            pieces += [text[start : match.start()], match[1]]
            start = match.end()
    return [*pieces, text[start:]]


def _strip_value(text: str) -> str:
    text = text.strip(" \t,;:")
    return text[1:-1] if re.fullmatch(QUOTED_PATTERN, text) else text


def parse_setup_line(line: str) -> list[tuple[str, dict[str, str]]]:
    """Return the name, which may be empty, and the arguments of each part of `line`. A value ends at the next key."""
    parts = []
    for part in _split_unquoted(PLUS_PATTERN, line.translate(TO_ASCII))[::2]:
        name, *pairs = _split_unquoted(KEY_PATTERN, part)
        parts.append((_strip_value(name), dict(zip(pairs[::2], map(_strip_value, pairs[1::2]), strict=True))))
    return parts


def normalize_name(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def match_name(text: str, names: Iterable[Any]) -> Any:
    """Return the one of `names` that equals `text` when normalized, preferring an exact match, or else `text`."""
    matches = (name for name in names if normalize_name(name) == normalize_name(text))
    return min(matches, key=lambda name: name != text, default=text)


def parse_arguments(arguments: Mapping[str, str], defaults: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Return `arguments` with the keys and types of `defaults`. `owner` names the preset or node in errors."""
    values = {}
    for key, text in arguments.items():
        if (key := match_name(key, defaults)) not in defaults:
            raise DDiTError(f"{owner} has no setting {key}. It has {', '.join(defaults)}.")
        value_type = type(defaults[key])
        try:
            values[key] = {"true": True, "false": False}[text.lower()] if value_type is bool else value_type(text)
        except (KeyError, ValueError):
            description = {bool: "true or false", int: "a whole number", float: "a number"}[value_type]
            raise DDiTError(f"{key} must be {description}, not {text!r}.") from None
    return values
