"""`ddit bench`. Modules that import torch are imported only after ComfyUI has chosen its allocator."""

import argparse
import asyncio
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..benchmark.settings import EXTRA_SCORES, CompareSettings
from ..demo import ADAPTERS_DIRECTORY
from ..planning.config import PAPER_THRESHOLD
from ..utils.comfyui import start_comfyui
from ..utils.errors import DDiTError
from ..utils.prompts import read_prompts
from .arguments import add_model_options, add_settings, get_setting_overrides

DEFAULT_SETUPS = ["balanced", "fast", "draft", "faithful"]
WAN_SETTINGS: dict[str, Any] = {"width": 832, "height": 480, "frames": 81, "cfg": 5.0}  # Wan 2.1's defaults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "setups",
        nargs="*",
        metavar="SETUP",
        help="what to compare with stock, such as fast, 'steps=12 sampler_name=ipndm' or "
        f"'EasyCache reuse_threshold=0.5' (default: {' '.join(DEFAULT_SETUPS)})",
    )
    add_model_options(parser)
    parser.add_argument("--vae", help="the VAE's file, unless the checkpoint holds one")
    parser.add_argument("--references", type=Path, help="a folder of images that a good result resembles")
    parser.add_argument("--pack", type=Path, action="append", default=[], help="another node pack's folder; repeatable")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the results and the cache (default: out)")
    parser.add_argument(
        "--extra", choices=EXTRA_SCORES, action="append", default=[], help="a further score; repeatable"
    )
    parser.add_argument(
        "--paper", type=float, nargs="?", const=PAPER_THRESHOLD, metavar="TAU",
        help="add the paper's experiments, around this threshold (default: %(const)s)",
    )  # fmt: skip
    parser.add_argument("--paper-adapter", default="", metavar="FILE", help="the adapter for those experiments")
    add_settings(parser, CompareSettings, per_model=("width", "height", "frames", "steps", "cfg"))


def build_paper_setups(threshold: float, adapter: str) -> list[str]:
    """Return the DDiT paper's ablations around `threshold`. A lower order has a larger signal, so tau is raised."""
    paper = f"paper threshold={threshold:g}"
    lines = [
        "manual manual=16x4p,16x2p,18xp",
        paper,
        *(f"paper threshold={threshold * factor:g}" for factor in (0.25, 0.5, 2, 4)),
        *(f"{paper} quantile={quantile}" for quantile in (0.2, 0.6, 0.8, -1)),
        *(f"paper threshold={threshold * factor:g} order={order}" for order, factor in ((1, 20), (2, 2))),
        *(f"{paper} steps={steps}" for steps in (28, 15)),
    ]
    return [*(f'{line} adapter="{adapter}"' if adapter else line for line in lines), "steps=28", "steps=15"]


async def _load_nodes(pack_directories: list[Path]) -> None:
    """Load ComfyUI's extra nodes, and the node packs in `pack_directories`."""
    import nodes

    await nodes.init_extra_nodes(init_custom_nodes=False, init_api_nodes=False)
    for directory in pack_directories:
        if not (directory / "__init__.py").is_file():
            raise DDiTError(f"{directory} is not a node pack: it has no __init__.py.")
        if not await nodes.load_custom_node(str(directory.resolve())):
            raise DDiTError(f"ComfyUI cannot load the pack in {directory}. Its log above says why.")


def run_command(args: argparse.Namespace) -> None:
    overrides = get_setting_overrides(args, CompareSettings)
    CompareSettings(**overrides)  # validates them before the model loads
    prompts = read_prompts(args.prompts) if args.prompts else ""
    paper_lines = build_paper_setups(args.paper, args.paper_adapter) if args.paper else []
    lines = [*args.setups, *paper_lines] or DEFAULT_SETUPS
    start_comfyui(args.comfyui, args.cpu)

    import torch

    from ..adapter.directory import register_adapter_directories
    from ..benchmark.comparison import run_comparison
    from ..benchmark.runner import Runner
    from ..benchmark.setups import uses_nodes
    from ..demo.dataset import DEFAULT_SETTINGS, get_dataset
    from . import loading

    register_adapter_directories(ADAPTERS_DIRECTORY)
    if args.pack or uses_nodes(lines):
        asyncio.run(_load_nodes(args.pack))
    model, clip, vae = loading.load_models(args.model, args.clip, args.fp8, args.shift, args.vae, needs_vae=True)
    defaults = WAN_SETTINGS if loading.is_wan(model) else {}
    settings = DEFAULT_SETTINGS.get(args.model.removesuffix(loading.BF16_SUFFIX), defaults) | overrides
    cache_key = " ".join(map(str, filter(None, [args.model, *args.clip, args.vae, args.fp8, args.shift])))
    dataset = get_dataset(clip)
    runner = Runner(model, clip, vae, dataset, prompts, CompareSettings(**settings), cache_key, args.references)
    if args.model in loading.RANDOM_MODELS:
        runner.upscale_vae = loading.create_random_vae(args.model)
    dtype = torch.bfloat16 if args.model.endswith(loading.BF16_SUFFIX) else torch.float32
    with tqdm(smoothing=0) as bar:

        def update_progress(done: int, total: int, text: str) -> None:
            bar.total = total
            bar.set_description(text[:60], refresh=False)
            bar.update(done - bar.n)

        results = run_comparison(runner, lines, args.out, update_progress, extras=args.extra, score_dtype=dtype)
    print(results.to_markdown())
    for row in results.report.rows if vae is None else ():
        for kind, (count, seconds) in row.calls.items():
            print(f"{row.name}: {count:g} x {kind}, {seconds * 1000:.1f} ms each")
    print(results.directory)
