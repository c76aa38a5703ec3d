"""Makes ComfyUI importable without starting its server. Nothing here imports torch before ComfyUI does."""

import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import gpu


@contextmanager
def override_attributes(owner: Any, **values: Any) -> Iterator[None]:
    """Set the attributes in `values` that `owner` has, and restore them after the block."""
    originals = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    try:
        for name in originals:
            setattr(owner, name, values[name])
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


def _add_to_import_path(directory: str | Path | None) -> None:
    if not directory or not Path(directory, "comfy", "samplers.py").is_file():
        cause = f"{directory} is not a ComfyUI folder" if directory else "ComfyUI's folder is not known"
        raise FileNotFoundError(f"{cause}. Give --comfyui or COMFYUI_PATH the folder that holds its main.py.")
    sys.path.insert(0, str(Path(directory).resolve()))  # first, or our `nodes` package would shadow its nodes.py


def initialize_comfyui(directory: str | Path | None, cpu: bool = False) -> None:
    """Make the ComfyUI in `directory` importable, for work whose speed and memory do not matter."""
    _add_to_import_path(directory)
    importlib.import_module("utils")  # before ComfyUI's nodes.py puts another `utils` on the path
    importlib.import_module("comfy.cli_args").args.cpu = cpu or not gpu.has_gpu()


def start_comfyui(
    directory: str | Path | None, cpu: bool, is_training: bool = False, on_allocator_set: Callable[[], object] = bool
) -> None:
    """Run the start-up of the ComfyUI in `directory`, without its server and other packs.

    That selects the allocator, then the memory manager, and reads the model paths.
    """
    _add_to_import_path(directory)
    if "comfy.model_management" in sys.modules:  # it is already running
        return
    # A subprocess looks for the GPU, since torch reads the allocator's settings when it is imported.
    cpu = cpu or subprocess.run([sys.executable, "-P", gpu.__file__]).returncode != 0
    os.environ.setdefault("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "1")  # main.py sets it only as a script
    with override_attributes(
        sys, argv=["main.py", "--disable-all-custom-nodes", "--verbose", "WARNING", *["--cpu"] * cpu]
    ):
        importlib.import_module("comfy.options").enable_args_parsing()
        importlib.import_module("cuda_malloc")
    if is_training:  # the trainer would otherwise load a second copy of the model
        importlib.import_module("comfy.cli_args").args.disable_dynamic_vram = True
    on_allocator_set()
    # ComfyUI's logger replaces the streams and handlers, and keeps every line for its server.
    with override_attributes(sys, stdout=sys.stdout, stderr=sys.stderr), override_attributes(logging.root, handlers=[]):
        logging.disable(logging.WARNING if "torch" in sys.modules else logging.NOTSET)  # main.py warns of that import
        try:
            importlib.import_module("main")
        finally:
            logging.disable(logging.NOTSET)
