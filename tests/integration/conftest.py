"""Initializes the ComfyUI in COMFYUI_PATH, and loads the pack as a custom node."""

import asyncio
import os

import pytest

from ddit_core.utils.comfyui import initialize_comfyui
from tools import ROOT

initialize_comfyui(os.environ.get("COMFYUI_PATH"))

import comfy.utils  # noqa: E402
import folder_paths  # noqa: E402
import nodes  # noqa: E402

EXTRA_NODE_MODULES = (
    "custom_sampler easycache torch_compile differential_diffusion model_advanced slg apg rope sd3 flux wan edit_model"
)


async def load_nodes():
    for name in EXTRA_NODE_MODULES.split():
        assert await nodes.load_custom_node(os.path.join(folder_paths.base_path, "comfy_extras", f"nodes_{name}.py"))  # noqa: PTH118
    assert await nodes.load_custom_node(str(ROOT))


asyncio.run(load_nodes())
comfy.utils.set_progress_bar_enabled(False)


@pytest.fixture
def adapter_directory(tmp_path, monkeypatch):
    """Yield an empty directory that replaces the user's models/ddit."""
    bundled_directory = folder_paths.get_folder_paths("ddit")[-1]
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "ddit", ([str(tmp_path), bundled_directory], set()))
    folder_paths.filename_list_cache.clear()
    yield tmp_path
    folder_paths.filename_list_cache.clear()


@pytest.fixture
def step_actions(monkeypatch):
    """Return a dict of functions by step. Each is removed and called when a progress bar reaches its step."""
    actions = {}
    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", lambda _, step, *a: actions.pop(step, bool)())
    return actions
