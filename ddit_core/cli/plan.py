"""`ddit plan`."""

import argparse
from pathlib import Path

from ..planning.config import PRESETS
from ..utils.comfyui import initialize_comfyui
from ..utils.setup_list import REQUIRED_COLUMNS, read_setups
from .arguments import add_comfyui_option

NOTABLE_SPEEDUP = 1.33  # `balanced` on an 8-step run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = f"a CSV file with the columns {', '.join(REQUIRED_COLUMNS)}; name, usage and scheduler may follow"
    parser.add_argument("setups", type=Path, help=help_text)
    presets = [name for name, config in PRESETS.items() if config]
    parser.add_argument("--preset", type=str.lower, choices=presets, default=presets[0], help="(default: %(default)s)")
    parser.add_argument("--vae", action="store_true", help="plan as if the VAE were connected to the loader")
    add_comfyui_option(parser)


def run_command(args: argparse.Namespace) -> None:
    setups, config = read_setups(args.setups), PRESETS[args.preset]
    assert config
    initialize_comfyui(args.comfyui, cpu=True)

    from ..sampling.dry_run import plan_setup

    results = [(setup, plan_setup(config, setup, args.vae)) for setup in setups]
    width = min(60, max(len(setup.name) for setup in setups))
    for setup, result in results:
        print(f"{setup.name:{width}} {result.speedup:5.2f}x  {'; '.join([result.evaluations, *result.notes])}")
    usages = {
        "sped up": sum(setup.usage for setup, result in results if result.speedup > 1.001),
        f"by {NOTABLE_SPEEDUP}x or more": sum(
            setup.usage for setup, item in results if item.speedup >= NOTABLE_SPEEDUP
        ),
        "with large patches": sum(setup.usage for setup, result in results if result.uses_low_resolution),
    }
    total = sum(setup.usage for setup in setups) or 1
    print(f"\n{args.preset}, by usage: {', '.join(f'{usage / total:.1%} {name}' for name, usage in usages.items())}.")
