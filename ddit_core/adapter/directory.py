"""ComfyUI's `ddit` model directory, which holds the adapters."""

from pathlib import Path

import folder_paths
from comfy.model_patcher import ModelPatcher

from ..models.base import get_model_family
from .adapted_model import find_adapter_problem, get_architecture, get_compute_dtype
from .config import ADAPTER_SUFFIX
from .file import AdapterError, load_adapter
from .layers import Adapter
from .model_fingerprint import is_same_checkpoint, sample_biases

DIRECTORY_NAME, BUILT_IN = "ddit", "built-in"


def register_adapter_directories(*bundled_directories: Path) -> None:
    """Register the user's directory, and after it the read-only `bundled_directories`."""
    for directory in (Path(folder_paths.models_dir, DIRECTORY_NAME), *bundled_directories):
        folder_paths.add_model_folder_path(DIRECTORY_NAME, str(directory))


def get_adapter_directories() -> list[Path]:
    """Return the registered directories. New adapters are saved in the first."""
    return list(map(Path, folder_paths.get_folder_paths(DIRECTORY_NAME)))


def list_adapter_names() -> list[str]:
    filenames = folder_paths.get_filename_list(DIRECTORY_NAME)
    return [BUILT_IN, *(name for name in filenames if name.lower().endswith(ADAPTER_SUFFIX))]


def get_adapter_path(name: str) -> Path | None:
    """Return the file of the adapter `name`, or None for `built-in`."""
    return None if name == BUILT_IN else Path(folder_paths.get_full_path_or_raise(DIRECTORY_NAME, name))


def load_adapter_for_model(model: ModelPatcher, path: Path) -> Adapter:
    """Return the adapter in `path`, in the compute dtype of `model`. Raise AdapterError if it does not fit."""
    family = get_model_family(model)
    if problem := find_adapter_problem(family):
        raise AdapterError(path, f"{problem}. Choose {BUILT_IN}")
    adapter = load_adapter(path, get_architecture(family), get_compute_dtype(model.model))
    if bias_sample := adapter.config.bias_sample:
        adapter.has_different_base = not is_same_checkpoint(bias_sample, sample_biases(family))
    return adapter
