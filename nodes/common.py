"""Inputs and helpers that several nodes use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import Field
from pathlib import Path
from typing import Any

import comfy.utils
import folder_paths
import numpy as np
import torch
from comfy_api.latest import io
from PIL import Image

from ..ddit_core.ui.node_status import NodeStatus, publish_status
from ..ddit_core.utils.errors import DDiTError
from ..ddit_core.utils.files import get_file_fingerprint
from ..ddit_core.utils.progress import ProgressCallback
from ..ddit_core.utils.prompts import find_prompt_file

CATEGORY = "DDiT"
ScheduleType, TraceType = io.Custom("DDIT_SCHEDULE"), io.Custom("DDIT_TRACE")


def to_image_tensor(image: Image.Image) -> torch.Tensor:
    """Return `image` as ComfyUI's IMAGE: [1, height, width, channels], from 0 to 1."""
    return torch.from_numpy(np.array(image, np.float32) / 255)[None]


def get_node_id(node: type[io.ComfyNode]) -> str | None:
    """Return the id of `node` in the graph, or None if a script calls it."""
    return node.hidden.unique_id if node.hidden else None


def get_input_directory() -> Path:
    return Path(folder_paths.get_input_directory())


@contextmanager
def track_job() -> Iterator[tuple[NodeStatus, ProgressCallback]]:
    """Yield the executing node's status, and a callback that updates its headline and the progress bar."""
    progress_bar = comfy.utils.ProgressBar(1)
    with publish_status(NodeStatus(is_job=True, headline="Starting")) as status:

        def report_progress(completed_count: int, total_count: int, text: str) -> None:
            progress_bar.update_absolute(completed_count, total_count)
            status.update_fields(headline=text)

        yield status, report_progress


def get_prompts_fingerprint(prompts: str | None) -> list[str]:
    """Return a value that changes with the file that `prompts` names."""
    if prompts is None:  # a linked input, which can name any text file
        return sorted(map(get_file_fingerprint, get_input_directory().rglob("*.[tT][xX][tT]")))
    with suppress(DDiTError, OSError):  # the node reports the error when it executes
        return [get_file_fingerprint(path)] if (path := find_prompt_file(prompts, get_input_directory())) else []
    return []


def create_prompts_input() -> io.Input:
    return io.String.Input(
        "prompts", multiline=True, default="", dynamic_prompts=False,
        placeholder="Prompts, one per line. Empty uses a varied list.",
        tooltip="One prompt per line, or the name of a .txt file in ComfyUI's input folder. Empty uses a varied list.",
    )  # fmt: skip


def create_setting_input(setting: Field[Any], options: Sequence[str] | None = None, optional: bool = False) -> io.Input:
    """Return the node input for the dataclass field `setting`. `options` replace those in its metadata."""
    metadata = dict(setting.metadata)
    arguments = {"default": setting.default, "tooltip": metadata.pop("tooltip"), "optional": optional}
    if options := options or metadata.get("options"):
        return io.Combo.Input(setting.name, list(options), **arguments)
    if setting.name == "seed":
        metadata["control_after_generate"] = False  # a job resumes only with the same seed
    input_types = {bool: io.Boolean, int: io.Int, float: io.Float, str: io.String}
    return input_types[type(setting.default)].Input(setting.name, **metadata, **arguments)
