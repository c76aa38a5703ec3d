"""Draws the contact sheet: one row per set-up, and one column per prompt."""

import textwrap
from collections.abc import Mapping, Sequence

from PIL import Image, ImageOps

from ...utils.plotting import SECONDARY_TEXT_COLOR, create_chart

TILE_SIDE, CAPTION_HEIGHT, HEADER_HEIGHT = 256, 28, 62  # px; the header fits three lines of a prompt


def draw_sheet(prompts: Sequence[str], rows: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    """Return the sheet for `rows`, which maps a caption to one image per prompt."""
    tile_size = ImageOps.contain(next(iter(rows.values()))[0], (TILE_SIDE, TILE_SIDE)).size
    tops = [HEADER_HEIGHT + CAPTION_HEIGHT + index * (tile_size[1] + CAPTION_HEIGHT) for index in range(len(rows))]
    width, height = max(2, len(prompts)) * TILE_SIDE, tops[-1] + tile_size[1]
    with create_chart(width, height, [*prompts, *rows]) as chart:
        for column, prompt in enumerate(prompts):
            text = textwrap.fill(prompt, 34 if prompt.isascii() else 19, max_lines=3, placeholder=" …")
            x = (column * TILE_SIDE + 6) / width
            chart.figure.text(x, 1 - 6 / height, text, size=9, color=SECONDARY_TEXT_COLOR, va="top")
        for top, caption in zip(tops, rows, strict=True):
            chart.figure.text(6 / width, 1 - (top - 8) / height, caption, size=12)
    for top, images in zip(tops, rows.values(), strict=True):
        for column, image in enumerate(images):
            chart.image.paste(image.resize(tile_size, Image.Resampling.LANCZOS), (column * TILE_SIDE, top))
    return chart.image
