"""The `ddit` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from ..utils.errors import DDiTError
from . import bench, plan, train

COMMANDS = {
    "train": (train, "train an adapter"),
    "bench": (bench, "compare presets and other accelerators with stock"),
    "plan": (plan, "say what a preset would do with a list of set-ups"),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="ddit", description="Tools of the ComfyUI-DDiT node pack.")
    subparsers = parser.add_subparsers(required=True, dest="command")
    for name, (module, help_text) in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=help_text))
    args = parser.parse_args(argv)
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        COMMANDS[args.command][0].run_command(args)
    except (DDiTError, OSError) as error:
        sys.exit(f"ddit: {error}")
    except KeyboardInterrupt:
        sys.exit("ddit: stopped. The same command resumes.")
