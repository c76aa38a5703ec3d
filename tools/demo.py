"""`make demo`: runs the demo workflow on a real server, as stock and with two presets."""

import sys

from PIL import Image

from ddit_core.utils.plotting import create_chart

from . import ROOT
from .server import ExecutionResult, Prompt, Server, start_server
from .workflow import find_node, load_prompt, override_inputs

OUTPUT_PATH = ROOT / "out" / "demo.png"
CAPTIONS = {"off": "Stock", "balanced": "balanced", "draft": "draft"}
MARGIN, CAPTION_HEIGHT = 12, 56  # in pixels


def _run_or_exit(server: Server, prompt: Prompt) -> ExecutionResult:
    result = server.run_prompt(prompt)
    if result.status != "success":
        sys.exit(f"The demo workflow failed: {result.error}")
    return result


def _draw_sheet(images: dict[str, Image.Image], chart: Image.Image) -> Image.Image:
    """Return a row of `images`, captioned with their keys, above `chart`."""
    side = (chart.width - MARGIN) // len(images) - MARGIN
    x_offsets, chart_top = range(MARGIN, chart.width - side, side + MARGIN), CAPTION_HEIGHT + side + MARGIN
    with create_chart(chart.width, height := chart_top + chart.height, font_size=18) as sheet:
        for x, caption in zip(x_offsets, images, strict=True):
            sheet.figure.text(x / chart.width, 1 - (CAPTION_HEIGHT - MARGIN) / height, caption)
    for x, image in zip(x_offsets, images.values(), strict=True):
        sheet.image.paste(image.resize((side, side), Image.Resampling.LANCZOS), (x, CAPTION_HEIGHT))
    sheet.image.paste(chart, (0, chart_top))
    return sheet.image


def main() -> None:
    print("Starting ComfyUI...", flush=True)
    with start_server() as server:
        prompt = load_prompt("DDiT image demo", server.fetch_route("object_info").json())
        sampler, saver, viewer = (
            find_node(prompt, name) for name in ("DDiTSampler", "SaveImage", "DDiTScheduleViewer")
        )
        _run_or_exit(server, override_inputs(prompt, "DDiTSampler", steps=2))  # a warm-up, which loads the model
        images, results = {}, {}
        for preset, name in CAPTIONS.items():
            print(f"Sampling: {name}...", flush=True)
            result = results[preset] = _run_or_exit(server, override_inputs(prompt, "DDiTLoader", preset=preset))
            speedup = results["off"].seconds[sampler] / result.seconds[sampler]
            caption = f"{name}: {result.seconds[sampler]:.1f} s" + f", {speedup:.1f}x faster" * (preset != "off")
            images[caption] = server.fetch_images(result, saver)[0]
        OUTPUT_PATH.parent.mkdir(exist_ok=True)
        _draw_sheet(images, server.fetch_images(result, viewer)[0]).save(OUTPUT_PATH)
    print(f"By the clock, on mini-FLUX with its adapter's latent upscaler in place of the VAE. {'. '.join(images)}.")
    print(f"Saved {OUTPUT_PATH}")


if __name__ == "__main__":
    main()
