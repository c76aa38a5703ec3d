import math
import time
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from PIL import Image, ImageColor

from ddit_core.benchmark.results.sheet import draw_sheet
from ddit_core.sampling.trace import CACHED, FORECAST, StepRecord, ThresholdCrossing, Trace
from ddit_core.ui.charts import STEP_KIND_COLORS, draw_schedule
from ddit_core.utils.plotting import RED, STYLE

RING_COLOR = "white"


def build_trace(kinds, **fields):
    """Return a trace with one step of each of `kinds`, and a signal that rises from 0.001 to 0.002."""
    steps = []
    for index, kind in enumerate(kinds):
        signal = dict.fromkeys((4, 2, 1), 0.001 * (1 + index / len(kinds)))
        patch_scale, skip_kind = {"4p": (4, None), "2p": (2, None), "p": (1, None)}.get(kind, (1, kind))
        steps.append(StepRecord(index, 1 - index / len(kinds), patch_scale, "a reason", skip_kind, signal, seconds=0.1))
    return Trace("test", steps=steps, **fields)


def find_color(image, color):
    """Return the mask of the pixels of `image` that have `color`, as [height, width]."""
    return (np.asarray(image) == ImageColor.getrgb(color)).all(-1)


def read_step_kinds(image, kinds):
    """Return the kind of each bar in the patch size panel, from left to right. Touching bars of a kind count once."""
    masks = np.array([find_color(image, STEP_KIND_COLORS[kind]) for kind in kinds])
    row_masks = masks[:, masks.sum((0, 2)).argmax()]  # that panel is the widest
    kind_indices = np.where(row_masks.any(0), row_masks.argmax(0), -1)
    return [kinds[index] for index, _ in groupby(kind_indices) if index >= 0]


@pytest.mark.parametrize(
    "kinds",
    [
        ["p"],
        ["4p", "4p", "2p", FORECAST, "2p", CACHED, "p", FORECAST, FORECAST, "p"],
        ["2p", FORECAST, "p", "4p"] * 250,
    ],
    ids=len,
)
def test_schedule_chart_and_table_show_every_step(kinds):
    chart = draw_schedule(trace := build_trace(kinds))
    assert chart.size == (1200, 700) and read_step_kinds(chart, sorted(set(kinds))) == kinds
    step_numbers = [int(line.split()[0]) for line in trace.format_table().splitlines()[-len(kinds) :]]
    assert step_numbers == list(range(1, len(kinds) + 1))


def test_schedule_chart_is_fast_for_1000_steps():
    def measure_cpu_seconds(step_count):
        trace, start_time = build_trace(["2p", FORECAST, "p", FORECAST] * (step_count // 4)), time.process_time()
        draw_schedule(trace)
        return time.process_time() - start_time

    measure_cpu_seconds(20)  # imports matplotlib
    assert measure_cpu_seconds(1000) < 3 * measure_cpu_seconds(20)


@pytest.mark.parametrize("index", [4, 15])
def test_schedule_chart_rings_threshold_crossing(index):
    crossing = ThresholdCrossing(index, 2, 0.0015)
    trace = build_trace(["2p"] * 20, threshold=0.0015, threshold_start_index=index, crossing=crossing)
    chart = draw_schedule(trace)
    ring_y, ring_x = np.argwhere(find_color(chart, RING_COLOR)).mean(0)
    threshold_y = (threshold_mask := find_color(chart, RED)).sum(1).argmax()
    start_x, end_x = np.flatnonzero(threshold_mask[threshold_y])[[0, -1]]
    step_width = (end_x - start_x) / (20 - index)
    assert ring_y == pytest.approx(threshold_y, abs=3) and ring_x == pytest.approx(start_x + step_width / 2, abs=3)
    assert not find_color(draw_schedule(replace(trace, crossing=None)), RING_COLOR).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, math.inf, math.nan])
def test_schedule_chart_accepts_degenerate_measurements(value):
    trace = build_trace(["2p", "p"], heatmap=np.full((4, 6), value))
    trace.steps = [replace(step, signal=dict.fromkeys((4, 2, 1), value), seconds=0.0) for step in trace.steps]
    assert read_step_kinds(draw_schedule(trace), ["2p", "p"]) == ["2p", "p"]


def test_schedule_chart_without_steps_shows_only_summary():
    first, second = (draw_schedule(Trace("test", notes=[note])) for note in ("one note", "another note"))
    assert first.size == (1200, 120) and first != second


def draw_prompt(prompt):
    """Return the pixels of a contact sheet whose only prompt is `prompt`."""
    return np.asarray(draw_sheet([prompt], {"stock": [Image.new("RGB", (64, 64))]}))


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("pair", [("кошка", "дождь"), ("γάτες", "βροχή"), ("\u306e", "\u210a")])
def test_non_latin_glyphs_are_drawn(pair):
    """The last pair is missing from matplotlib's default font, but is in another font that it ships."""
    assert not np.array_equal(*map(draw_prompt, pair))


def test_prompt_is_not_parsed_as_mathtext(monkeypatch):
    """Matplotlib parses only paired dollar signs, so a prefix with one shows how the literal text starts."""
    prefix = draw_prompt("$5 or")
    prefix_width = np.flatnonzero((prefix != draw_prompt("")).any(axis=(0, 2))).max()

    def starts_with_prefix():
        return np.array_equal(draw_prompt("$5 or $6")[:, :prefix_width], prefix[:, :prefix_width])

    assert starts_with_prefix()
    monkeypatch.setitem(STYLE, "text.parse_math", True)
    assert not starts_with_prefix()
