"""Matplotlib figures in the pack's style. Matplotlib is imported on use, without pyplot and its global state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from .errors import import_optional

BACKGROUND_COLOR, AXES_COLOR, TEXT_COLOR, SECONDARY_TEXT_COLOR = "#1b1d22", "#262930", "#f0f1f4", "#a3a9b5"
BLUE, TEAL, ORANGE, RED, GRAY = "#5b9cf5", "#3fc9a2", "#f5a742", "#f2708a", "#7c8494"
PALETTE = (ORANGE, BLUE, TEAL, RED, "#b794f6", "#e6e05a", "#8fd3f4", "#c49a6c", "#9be564", TEXT_COLOR)
DPI, DEFAULT_FONT = 100, "DejaVu Sans"  # matplotlib's defaults; it ships that font
STYLE = {
    "figure.facecolor": BACKGROUND_COLOR,
    "figure.constrained_layout.w_pad": 0.1,
    "axes.facecolor": AXES_COLOR,
    "axes.grid": True,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # prompts can contain $
    "text.usetex": False,
    **dict.fromkeys(("axes.edgecolor", "grid.color"), "#3a3e48"),
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), SECONDARY_TEXT_COLOR),
}


@dataclass
class Chart:
    figure: Any
    image: Image.Image = field(init=False)  # set when the `create_chart` block exits


def format_log_axis(axis: Any) -> None:
    """Label the logarithmic `axis` with plain numbers. Its default labels need mathtext, which STYLE disables."""
    minimum, maximum = axis.get_view_interval()
    multiples = (1, 2, 5) if maximum <= 100 * minimum else (1,)
    axis.set_major_locator(import_optional("matplotlib.ticker").LogLocator(subs=multiples, numticks=6))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def find_font_families(texts: Iterable[str]) -> list[str]:
    """Return DEFAULT_FONT, then the installed font families that have the other glyphs in `texts`."""
    manager, families = import_optional("matplotlib.font_manager"), [DEFAULT_FONT]
    missing = {ord(letter) for letter in set().union(*texts) if letter.isprintable() and not letter.isascii()}
    upright = {font.name for font in manager.fontManager.ttflist if font.style == "normal"}
    for family in sorted(upright, key=lambda name: (name != DEFAULT_FONT, "Sans" not in name, name)):
        if missing and not family.startswith("Last Resort"):  # that font has a placeholder for every code point
            with suppress(OSError, RuntimeError, ValueError):  # a font that FreeType cannot read
                font = manager.get_font(manager.findfont(manager.FontProperties([family]), fallback_to_default=False))
                if found := missing & font.get_charmap().keys():
                    families, missing = [*families, family], missing - found
    return list(dict.fromkeys(families))


@contextmanager
def create_chart(width: int, height: int, texts: Iterable[str] = (), font_size: float = 10) -> Iterator[Chart]:
    """Yield a chart of `width` x `height` pixels with fonts for the user's `texts`, and render it on exit."""
    style = STYLE | {"font.family": find_font_families(texts), "font.size": font_size}
    with import_optional("matplotlib").rc_context(style):
        figure = import_optional("matplotlib.figure").Figure((width / DPI, height / DPI), DPI, layout="constrained")
        canvas, chart = import_optional("matplotlib.backends.backend_agg").FigureCanvasAgg(figure), Chart(figure)
        yield chart
        canvas.draw()
        chart.image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
