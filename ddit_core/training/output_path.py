"""Checks the path of a new adapter. An existing file is never overwritten or hidden."""

from contextlib import suppress
from pathlib import Path

from ..adapter.config import ADAPTER_SUFFIX, Architecture
from ..adapter.directory import get_adapter_directories
from ..adapter.file import AdapterError, load_adapter
from ..utils.errors import DDiTError
from .result import TrainingResult
from .settings import TrainingConfig, describe_differences


def check_path_unused(path: Path, detail: str = "") -> Path:
    """Return `path`. Raise DDiTError, with `detail` in its message, if it exists."""
    if path.exists():
        raise DDiTError(f"{path.name} already exists in {path.parent}{detail}. Choose another name, or move it.")
    return path


def check_name_collision(output_directory: Path, name: str) -> None:
    """Raise DDiTError if another adapter directory holds `name`, since the loader lists one file per name."""
    directories, output_directory = [path.resolve() for path in get_adapter_directories()], output_directory.resolve()
    for directory in directories if output_directory in directories else ():
        filenames = {path.relative_to(directory).as_posix().casefold() for path in directory.rglob("*")}
        if directory != output_directory and f"{name}{ADAPTER_SUFFIX}".casefold() in filenames:
            raise DDiTError(f"{directory} has an adapter {name}, and a new one would hide it. Choose another name.")


def find_finished_run(path: Path, training_config: TrainingConfig, architecture: Architecture) -> TrainingResult | None:
    """Return the result in `path`, or None if there is no file. Raise DDiTError unless it matches `training_config`."""
    detail = ""
    with suppress(AdapterError, OSError):  # check_path_unused reports a file that does not load
        if path.exists() and "held_out_error" in (config := load_adapter(path, architecture).config).training:
            if not (differences := describe_differences(config.training, training_config)):
                return TrainingResult(path, config)
            detail = f", and was trained with other settings ({differences})"
    check_path_unused(path, detail)
    return None
