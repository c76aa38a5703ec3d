"""Writes the results of a comparison into a new directory."""

import base64
import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from PIL import Image

from ..advice import Advice, create_advice
from ..cache import SampleCache
from ..report import Report
from ..settings import Case
from .pages import BLIND_TEST_PAGE, REPORT_PAGE, render_page
from .plots import draw_frontier, draw_signals
from .sheet import draw_sheet

PREVIEW_COUNT, PREVIEW_SIDE = 8, 1024  # the cases in the sheet and the report, and their maximum side in px
MAX_PAIR_COUNT, MAX_MEDIA_BYTES = 200, 200 * 2**20  # more than a user votes on, and than a browser opens quickly
CLIP_OPTIONS = {"duration": 62, "quality": 95}  # for WebP; 62 ms per frame is Wan's 16 fps


@dataclass(frozen=True)
class Results:
    directory: Path
    report: Report
    advice: Advice
    plot: Image.Image
    sheet: Image.Image | None
    pages: list[str]

    def to_markdown(self) -> str:
        advice = self.advice
        return "\n\n".join([self.report.to_markdown(), advice.recommendation, *advice.summaries, *advice.comparisons])


def _encode_data_url(*frames: Image.Image, **options: Any) -> str:
    frames[0].save(file := io.BytesIO(), "WEBP", method=0, save_all=True, append_images=frames[1:], **options)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def _load_previews(report: Report, caches: Sequence[SampleCache]) -> dict[str, list[Image.Image]]:
    """Return the middle frame of each of the first cases, by the set-up's caption."""
    previews: dict[str, list[Image.Image]] = {}
    for index, (cache, row) in enumerate(zip(caches, report.rows, strict=False)):
        caption = f"{index}. {row.name}: {row.metrics['speedup'].value:.1f}x" if index else row.name
        for frames in map(cache.get_frames, report.cases[:PREVIEW_COUNT]):
            previews.setdefault(caption, []).append(image := Image.fromarray(frames[len(frames) // 2].numpy()))
            image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE), Image.Resampling.LANCZOS)
    return previews


def _build_blind_test(cases: Sequence[Case], caches: Sequence[SampleCache]) -> dict[str, Any]:
    """Return the page's data, which pairs each contender's image with the baseline's. Each pair indexes `media`."""
    pairs, media = list[dict[str, object]](), list[str]()
    for case in cases:
        if len(pairs) >= MAX_PAIR_COUNT or sum(map(len, media)) >= MAX_MEDIA_BYTES:
            break
        for index, cache in enumerate(caches[1:], 1):
            indices = {"stock": len(media), "other": len(media) + index}
            pairs.append({"prompt": case.prompt, "seed": case.seed, "setup": cache.contender.name, **indices})
        for cache in caches:
            frames = list(map(Image.fromarray, cache.get_frames(case).numpy()))
            # An image is lossless, so that the codec cannot affect a vote. A lossless clip would be too large.
            media.append(_encode_data_url(*frames, **(CLIP_OPTIONS if frames[1:] else {"lossless": True})))
    test_id = hashlib.sha256(json.dumps([pairs, media]).encode()).hexdigest()[:16]
    return {"test": test_id, "pairs": pairs, "media": media}


def save_results(report: Report, caches: Sequence[SampleCache], output_directory: Path) -> Results:
    """Save `report` with its charts and pages. `caches` has one per row, or none if the model has no VAE."""
    directory = next(path for number in count(1) if not (path := output_directory / f"compare_{number:05}").exists())
    directory.mkdir(parents=True)
    advice, previews = create_advice(report), _load_previews(report, caches)
    prompts = [case.prompt for case in report.cases[:PREVIEW_COUNT]]
    (directory / "report.json").write_text(report.to_json(), "utf-8")
    plot, sheet = draw_frontier(report), draw_sheet(prompts, previews) if previews else None
    signals = draw_signals(rows) if (rows := [row for row in report.rows if row.signal]) else None
    for name, chart in {"plot": plot, "sheet": sheet, "signals": signals}.items():
        if chart:
            chart.save(directory / f"{name}.png")
    pages = {BLIND_TEST_PAGE: _build_blind_test(report.cases, caches)} if len(caches) > 1 else {}
    urls = {name: [_encode_data_url(image, quality=95) for image in images] for name, images in previews.items()}
    pages[REPORT_PAGE] = {  # render_stored_page reads these keys from older files too
        "recommendation": advice.recommendation,
        "verdicts": advice.summaries,
        "rivals": advice.comparisons,
        "settings": asdict(report.settings) | {"machine": report.machine},
        "tables": report.build_tables(),
        "plot": _encode_data_url(plot, lossless=True),
        "prompts": prompts,
        "pictures": list(urls.items()),
        "blindTest": BLIND_TEST_PAGE in pages,
    }
    for name, data in pages.items():
        (directory / name).write_text(render_page(name, json.dumps(data)), "utf-8")
    return Results(directory, report, advice, plot, sheet, sorted(pages, reverse=True))
