"""Reads a CSV file of set-ups for `ddit plan`."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import DDiTError

MAX_FILE_SIZE, MAX_STEP_COUNT, MAX_SIDE = 2**20, 10_000, 16_384  # input limits; the last two are ComfyUI's
REQUIRED_COLUMNS = ("class", "steps", "sampler", "condition", "size")
COLUMN_ALIASES = {"host class": "class", "image condition": "condition"}
NO_CONDITION_PATTERN = r"(?i)\W*|no|none|false|0|#?n/?a|(text|txt|t)[ _-]?(to|2)[ _-]?(image|img|i|video|vid|v)"
REFERENCE_PATTERN, CONDITION_PATTERN = r"(?i)reference|edit|TextEncodeQwenImage21", r"(?i)yes|true|1|start frame"


@dataclass(frozen=True)
class SamplerRun:
    model_class: str
    sampler: str
    scheduler: str
    condition: str  # the cell's text
    size: tuple[int, int, int]  # width, height and frame count
    step_indices: range  # within a schedule of `total_step_count`
    total_step_count: int

    @property
    def has_image_condition(self) -> bool:
        return not re.fullmatch(NO_CONDITION_PATTERN, self.condition)

    @property
    def has_reference(self) -> bool:
        return bool(re.search(REFERENCE_PATTERN, self.condition))

    @property
    def has_unknown_condition(self) -> bool:
        return self.has_image_condition and not (self.has_reference or re.fullmatch(CONDITION_PATTERN, self.condition))


@dataclass(frozen=True)
class Setup:
    name: str
    usage: float
    runs: list[SamplerRun]


def _normalize_cell(cell: str) -> str:
    """Return `cell` with single spaces, and without the control characters that a terminal would interpret."""
    return " ".join("".join(character if character.isprintable() else " " for character in cell).split())


def _parse_size(text: str) -> tuple[int, int, int]:
    if match := re.fullmatch(r"~?\s*(\d{1,5})\s*[x×*]\s*(\d{1,5})(?:\s*[x×*]\s*(\d{1,5}))?", text.lower()):
        width, height, frame_count = (int(number or 1) for number in match.groups())
        if min(width, height) >= 32 and frame_count and max(width, height, frame_count) <= MAX_SIDE:
            return width, height, frame_count
    raise ValueError(f"size must be like 1024x1024 or 832x480x81, with sides from 32 to {MAX_SIDE}, not {text!r}")


def _parse_setup(row: dict[str, str]) -> Setup:
    """Return the set-up in `row`. A cell may join a value per sampler by +. One class and size share a schedule."""
    if not re.fullmatch(r"[0-9]{1,15}", usage := row.get("usage") or "1"):
        raise ValueError(f"usage must be a whole number without separators, not {usage!r}")
    cells = {name: list(map(str.strip, row.get(name, "").split("+"))) for name in (*REQUIRED_COLUMNS, "scheduler")}
    counts = [int(text) if re.fullmatch(r"[0-9]{1,5}", text) else 0 for text in cells["steps"]]
    if min(counts) < 1 or sum(counts) > MAX_STEP_COUNT:
        raise ValueError(f"steps must be like 20 or 10+10, and {MAX_STEP_COUNT} at most, not {row['steps']!r}")
    for name in ("class", "sampler"):
        if not all(cells[name]):
            raise ValueError(f"{name} is empty")
    shares_schedule, runs = len(cells["class"]) == len(cells["size"]) == 1, []
    for index, count in enumerate(counts):
        values = {name: parts[min(index, len(parts) - 1)] for name, parts in cells.items()}
        start, total = (sum(counts[:index]), sum(counts)) if shares_schedule else (0, count)
        texts = values["class"].rstrip("*"), values["sampler"].lower(), values["scheduler"].lower(), values["condition"]
        runs.append(SamplerRun(*texts, _parse_size(values["size"]), range(start, start + count), total))
    return Setup(row.get("name") or row["class"], int(usage), runs)


def read_setups(path: Path) -> list[Setup]:
    """Return the set-ups in the CSV file at `path`. Raise DDiTError with the line of an invalid one."""
    if path.stat().st_size > MAX_FILE_SIZE:
        raise DDiTError(f"{path} is larger than {MAX_FILE_SIZE // 2**20} MB.")
    try:
        text = path.read_text("utf-8-sig")
        reader = csv.reader(text.splitlines(True), delimiter=max(",;\t", key=text.count), skipinitialspace=True)
        rows = [(reader.line_num, cells) for row in reader if any(cells := list(map(_normalize_cell, row)))]
    except (UnicodeDecodeError, csv.Error) as error:
        raise DDiTError(f"{path} is not a CSV file in UTF-8: {error}") from error
    header = [title.lower().replace("_", " ") for title in (rows[0][1] if rows else ())]
    header = [COLUMN_ALIASES.get(title, title) for title in header]
    if name := next((name for name in REQUIRED_COLUMNS if header.count(name) != 1), None):
        columns = ", ".join(REQUIRED_COLUMNS)
        raise DDiTError(f"The first row of {path} must name the column {name}, once. It needs {columns}.")
    if len(rows) == 1:
        raise DDiTError(f"{path} lists no set-ups.")
    setups = []
    for line_number, cells in rows[1:]:
        try:
            setups.append(_parse_setup(dict(zip(header, [*cells, *[""] * len(header)], strict=False))))
        except ValueError as error:
            raise DDiTError(f"Line {line_number} of {path}: {error}.") from error
    return setups
