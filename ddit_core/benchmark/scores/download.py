"""Downloads a scoring model from Hugging Face in a subprocess, so that a cancel or a timeout can end it."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from ...utils.errors import DDiTError, import_optional
from ...utils.progress import ProgressCallback

STALL_TIMEOUT = 60  # seconds without new data
SCRIPT = "import sys, huggingface_hub\nfor file in sys.argv[2:]: huggingface_hub.hf_hub_download(sys.argv[1], file)"


def get_model_directory(name: str, files: Sequence[str], progress: ProgressCallback, remedy: str = "") -> Path:
    """Return the directory `name`, or the cached snapshot of the repository `name`. Missing `files` are downloaded."""
    if Path(name).is_dir():
        return Path(name)
    hub = import_optional("huggingface_hub")
    try:
        if not all(isinstance(hub.try_to_load_from_cache(name, file), str) for file in files):
            _download_files(name, files, Path(hub.constants.HF_HUB_CACHE), progress)
    except hub.errors.HFValidationError as error:
        raise DDiTError(f"There is no folder {name} with the model that scores the images.") from error
    except OSError as error:
        raise DDiTError(f"Cannot download {name}, which scores the images: {error}. {remedy}".strip()) from error
    return Path(hub.try_to_load_from_cache(name, files[0])).parent


def _get_directory_size(directory: Path) -> int:
    size = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # a finished file is renamed
            size += path.lstat().st_size
    return size


def _download_files(name: str, files: Sequence[str], cache_directory: Path, progress: ProgressCallback) -> None:
    directory, size, last_change_time = cache_directory / f"models--{name.replace('/', '--')}", 0, time.monotonic()
    # Without Xet, a file grows as its data arrives.
    environment = os.environ | {"HF_HUB_CACHE": str(cache_directory), "HF_HUB_DISABLE_XET": "1"}
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([sys.executable, "-c", SCRIPT, name, *files], env=environment, stderr=log)
        try:
            while process.poll() is None:
                if (new_size := _get_directory_size(directory)) != size:
                    size, last_change_time = new_size, time.monotonic()
                if time.monotonic() - last_change_time > STALL_TIMEOUT:
                    raise TimeoutError(f"nothing has arrived for {STALL_TIMEOUT} seconds")
                progress(0, 1, f"Downloading {name}: {size / 1e6:.0f} MB so far")
                time.sleep(0.2)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            log.seek(0)
            raise OSError((log.read().strip().splitlines() or [f"exit status {process.returncode}"])[-1].rstrip("."))
