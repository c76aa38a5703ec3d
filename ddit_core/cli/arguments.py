"""The options that the commands share."""

import argparse
import os
from dataclasses import fields
from pathlib import Path
from typing import Any


def add_comfyui_option(parser: argparse.ArgumentParser) -> None:
    parent = Path(__file__).absolute().parents[3]
    default = os.environ.get("COMFYUI_PATH") or (parent.parent if parent.name == "custom_nodes" else None)
    help_text = "ComfyUI's folder (default: COMFYUI_PATH, or the one that this pack is installed in)"
    parser.add_argument("--comfyui", default=default, help=help_text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        help="a FLUX or Wan diffusion model or checkpoint, as a path or a name in ComfyUI's folders; or mini-flux, "
        "mini-edit or mini-wan, which take -bf16 after the name; or random-flux or random-wan (full size with random "
        "weights, for timing)",
    )
    parser.add_argument("--clip", nargs="+", default=[], help="text encoder files: clip_l and t5xxl, or umt5")
    parser.add_argument("--fp8", action="store_true", help="hold the model's weights in fp8")
    parser.add_argument("--shift", type=float, help="the time shift that you sample with, if not the model's own")
    parser.add_argument(
        "--prompts", type=Path, help="a UTF-8 text file with one prompt per line (default: a varied list)"
    )
    add_comfyui_option(parser)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")


def add_settings(parser: argparse.ArgumentParser, settings: Any, per_model: tuple[str, ...] = ()) -> None:
    """Add an option for each field of the dataclass `settings`. The defaults of `per_model` depend on the model."""
    for setting in fields(settings):
        kind: dict[str, Any] = {"type": type(setting.default)}
        if isinstance(setting.default, bool):
            kind = {"action": argparse.BooleanOptionalAction}
        elif "options" in setting.metadata:
            kind = {"type": str.lower, "choices": setting.metadata["options"]}
        default = "the model's usual one" if setting.name in per_model else repr(setting.default)
        help_text = f"{setting.metadata['tooltip']} (default: {default})"
        parser.add_argument(f"--{setting.name.replace('_', '-')}", help=help_text, **kind)


def get_setting_overrides(args: argparse.Namespace, settings: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `settings` that the user has set in `args`."""
    return {field.name: value for field in fields(settings) if (value := getattr(args, field.name)) is not None}
