"""The charts that the nodes output: a sampling trace, and a training result."""

import textwrap
from typing import Any

import numpy as np
from PIL import Image

from ..ops.shapes import LARGE_PATCH_SCALES, PATCH_SCALE_NAMES, format_patch_scale
from ..sampling.trace import CACHED, FORECAST, OMITTED, STEP_KIND_LABELS, Trace
from ..training.result import TrainingResult
from ..utils.plotting import BLUE, GRAY, ORANGE, RED, SECONDARY_TEXT_COLOR, TEAL, create_chart, format_log_axis

STEP_KIND_COLORS = {"4p": TEAL, "2p": BLUE, "p": ORANGE, FORECAST: GRAY, OMITTED: GRAY, CACHED: "#8a7bb8"}
FONT_SIZE, LINE_LENGTH = 16, 100  # in points and characters; the templates show the chart at 0.3 of its size
KIND_LABELS = STEP_KIND_LABELS | {kind: f"{name} ({kind})" for kind, name in PATCH_SCALE_NAMES.items()}
LEGEND_STYLE = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": 4, "fontsize": "small", "borderpad": 0}
LEGEND_STYLE |= {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 1, "borderaxespad": 0.3}


def draw_loss(result: TrainingResult) -> Image.Image:
    with create_chart(1200, 560, [summary := textwrap.fill(result.summary, 120)]) as chart:
        chart.figure.suptitle(summary, x=0.01, ha="left", color=RED if result.has_warning else None)
        loss_axes, error_axes = chart.figure.subplots(1, 2, width_ratios=(2, 1))
        for kind, curve in result.loss_curves.items():
            steps = (np.arange(len(curve)) + 0.5) * result.config.training["steps"] / len(curve)
            loss_axes.semilogy(steps, curve, ".-", color=STEP_KIND_COLORS[kind], label=KIND_LABELS[kind])
            format_log_axis(loss_axes.yaxis)
            loss_axes.legend()
        loss_axes.set(title="Training loss", xlabel="Step")
        for kind, errors in result.held_out_errors.items():
            labels, colors = [f"built-in\n{kind}", f"trained\n{kind}"], [GRAY, STEP_KIND_COLORS[kind]]
            error_axes.bar_label(error_axes.bar(labels, errors[::-1], color=colors), fmt="{:.4f}")
        error_axes.set_title("Error on unseen prompts: lower is better")
    return chart.image


def draw_schedule(trace: Trace) -> Image.Image:
    """Return the patch size, signal and time per step, and the heatmap. Without steps, only the summary is drawn."""
    summary, decisions = (
        textwrap.fill(text, LINE_LENGTH, max_lines=4) for text in (trace.summary, trace.describe_decisions())
    )
    with create_chart(1200, 700 if trace.steps else 120, [summary], FONT_SIZE) as chart:
        chart.figure.suptitle(summary, x=0.01, ha="left", size=FONT_SIZE)
        if trace.steps:
            chart.figure.supxlabel(decisions, x=0.01, ha="left", size=FONT_SIZE)
            layout = [["size", "size"], ["signal", "heatmap"], ["time", "heatmap"]]
            axes = chart.figure.subplot_mosaic(layout, width_ratios=(2.6, 1), height_ratios=(1, 3, 1.7))
            _draw_bars(axes["size"], "Patch size", trace, [0.3 if step.skip_kind else 1 for step in trace.steps])
            legend = dict(zip(*reversed(axes["size"].get_legend_handles_labels()), strict=True))  # each label once
            axes["size"].legend(legend.values(), legend, **LEGEND_STYLE)
            axes["size"].set(ylim=(0, 1), yticks=[])
            time_title = f"Time per step in ms, {sum(step.seconds for step in trace.steps):.1f} s in all"
            _draw_bars(axes["time"], time_title, trace, [1000 * step.seconds for step in trace.steps])
            _draw_signal(axes["signal"], trace)
            _draw_heatmap(axes["heatmap"], trace.heatmap)
    return chart.image


def _format_step_axes(axes: Any, title: str, trace: Trace) -> None:
    axes.set_title(title, loc="left", size=FONT_SIZE)
    axes.set_xlim(0.5, len(trace.steps) + 0.5)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(False, axis="x")


def _draw_placeholder(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=SECONDARY_TEXT_COLOR)
    axes.set_yticks([])


def _draw_bars(axes: Any, title: str, trace: Trace, heights: list[float]) -> None:
    """Draw each kind's bars as one polygon. `axes.bar` creates an artist per step, which is slow for 1,000 steps."""
    _format_step_axes(axes, title, trace)
    half_width = 0.44 if len(heights) <= 100 else 0.5  # narrower gaps would alias
    for kind, color in STEP_KIND_COLORS.items():
        if indices := [index for index, step in enumerate(trace.steps) if step.kind == kind]:
            x = np.add.outer(indices, 1 + half_width * np.array([-1, -1, 1, 1])).ravel()
            y = np.outer(np.take(heights, indices), [0, 1, 1, 0]).ravel()
            axes.fill_between(x, y, color=color, linewidth=0, snap=True, zorder=3, label=KIND_LABELS[kind])
    axes.set_ylim(bottom=0)


def _draw_signal(axes: Any, trace: Trace) -> None:
    _format_step_axes(axes, "Signal: how fast detail changes", trace)
    signals = np.array([[(step.signal or {}).get(scale, 0) for step in trace.steps] for scale in LARGE_PATCH_SCALES])
    if not (is_measured := (signals > 0) & np.isfinite(signals)).any():
        return _draw_placeholder(axes, "Too few evaluations in a row to measure it")
    for scale, values in zip(LARGE_PATCH_SCALES, np.where(is_measured, signals, np.nan), strict=True):
        kind = format_patch_scale(scale)
        axes.semilogy(np.arange(len(values)) + 1, values, ".-", color=STEP_KIND_COLORS[kind], linewidth=2, label=kind)
    if trace.threshold:
        x = trace.threshold_start_index + 0.5, len(trace.steps) + 0.5
        axes.plot(x, [trace.threshold] * 2, "--", color=RED, linewidth=2, label="threshold")
    if crossing := trace.crossing:
        axes.scatter(crossing.index + 1, crossing.signal, 400, "none", edgecolors="white", linewidths=3, zorder=3)
    axes.set_ymargin(0.12)
    format_log_axis(axes.yaxis)
    axes.legend(**LEGEND_STYLE)


def _draw_heatmap(axes: Any, heatmap: np.ndarray | None) -> None:
    axes.set_title("Where it was high", size=FONT_SIZE)
    axes.set(xticks=[], yticks=[])
    if heatmap is None:
        return _draw_placeholder(axes, "Not measured")
    axes.imshow(np.nan_to_num(heatmap, posinf=0), "inferno", interpolation="nearest")
    axes.set_xlabel("Bright: hardest to predict", size="small")
