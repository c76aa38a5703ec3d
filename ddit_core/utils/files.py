"""Resolves, identifies and writes files."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from .errors import DDiTError


def resolve_safe_path(directory: Path, name: str, description: str) -> Path:
    """Return the path of `name` in `directory`. A shared workflow must not reach a file outside it."""
    path = (directory / name.strip().strip('"').replace("\\", "/")).resolve()
    if not path.is_relative_to(directory.resolve()):
        raise DDiTError(f"The {description} {name} must be in {directory}.")
    return path


def get_file_fingerprint(path: Path) -> str:
    """Return a text that changes when the file at `path` does."""
    status = path.stat() if path.exists() else None
    return f"{path.name} {status and status.st_mtime_ns} {status and status.st_size}"


def compute_digest(*values: object) -> str:
    """Return a hash of the repr of `values`, short enough for a file name."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]


@contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise DDiTError(f"Cannot write {path.name} in {path.parent}: {error.strerror or error}.") from error


def check_disk_space(path: Path, byte_count: int) -> None:
    """Raise DDiTError unless `byte_count` bytes can be written in the directory of `path`."""
    with _report_write_errors(path), TemporaryFile(dir=path.parent):
        if (free_bytes := shutil.disk_usage(path.parent).free) < byte_count:
            raise OSError(f"this needs {byte_count / 2**20:.0f} MiB, and the disk has {free_bytes / 2**20:.0f} free")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once the block has ended and its content is on disk."""
    partial_path = path.with_name(f"{path.name}.partial")
    with _report_write_errors(path):
        try:
            with partial_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
