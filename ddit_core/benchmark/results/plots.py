"""Plots a comparison's quality against its speed, and the signal per step."""

import textwrap
from collections.abc import Sequence
from itertools import cycle

from PIL import Image

from ...utils.plotting import BLUE, PALETTE, create_chart, format_log_axis
from ..report import Report, Row

TITLES = {
    "excess_distance": "Excess distance: lower is better, 0 is as good as stock",
    "reference_distance": "Reference distance: lower is better, 0 is as near as stock",
    "psnr": "PSNR to the same seed: higher keeps stock's image",
    "seconds": "Seconds",
}


def _shorten_name(name: str, width: int) -> str:
    return textwrap.fill(name, width, max_lines=1, placeholder=" …")


def draw_frontier(report: Report) -> Image.Image:
    """Return a chart of the first two metrics in TITLES that `report` has, against the speed-up."""
    rows = report.rows[1:]
    keys = [key for key in TITLES if any(key in row.metrics for row in rows)][:2]
    colors = dict(zip(dict.fromkeys(row.family for row in rows), cycle(PALETTE)))
    with create_chart(1280, 540 + 11 * len(rows), [row.name for row in rows]) as chart:
        for index, key in enumerate(keys, 1):
            axes = chart.figure.add_subplot(1, len(keys), index, title=TITLES[key])
            axes.set_xlabel("Speed-up by the clock. Bars are one standard error.")
            axes.xaxis.set_major_formatter("{x:g}x")
            for number, row in enumerate(rows, 1):
                x, y, color = row.metrics["speedup"], row.metrics[key], colors[row.family]
                label = f"{number}. {_shorten_name(row.name, 70)}" if index == 1 else None
                axes.errorbar(x.value, y.value, y.error, x.error, "o", color=color, label=label)
                axes.annotate(str(number), (x.value, y.value), (5, 5), textcoords="offset points", color=color)
            for family, color in colors.items():
                members = (row.metrics for row in rows if row.family == family)
                points = sorted((metrics["speedup"].value, metrics[key].value) for metrics in members)
                axes.plot(*zip(*points, strict=True), color=color, alpha=0.4)
        if rows:
            chart.figure.legend(loc="outside lower left", ncols=2)
    return chart.image


def draw_signals(rows: Sequence[Row]) -> Image.Image:
    """Return a chart with one subplot for each of `rows`, which must have a signal."""
    grid_height = -(-len(rows) // 3)
    with create_chart(1280, 50 + 240 * grid_height, [row.name for row in rows]) as chart:
        chart.figure.suptitle("The signal in 2p patches per step: its mean over prompts, and one deviation each way")
        for index, row in enumerate(rows, 1):
            first = next(iter(chart.figure.axes), None)
            axes = chart.figure.add_subplot(grid_height, 3, index, title=_shorten_name(row.name, 40), sharey=first)
            axes.errorbar([step + 1 for step in row.signal], *zip(*row.signal.values(), strict=True), fmt=".", c=BLUE)
            axes.set_yscale("log")
            format_log_axis(axes.yaxis)
    return chart.image
