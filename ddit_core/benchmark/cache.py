"""Caches samples on disk, so that a comparison resumes. A missing or corrupt file is created again."""

import hashlib
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..utils.files import compute_digest, open_atomic
from .runner import Contender, Runner, Timing
from .scores.dino import Dino
from .settings import WARMUP_CASE, Case

CACHE_VERSION = 5  # part of every file name: increment it when the file format or a preset's behavior changes
MAX_WARMUP_ERROR = 0.05  # mean absolute, in 8-bit levels: kernels may round differently between runs
READ_ERRORS = (OSError, SafetensorError, LookupError, TypeError, ValueError)


def _compute_checksum(content: Tensor | str) -> str:
    return str(zlib.crc32(content.encode() if isinstance(content, str) else content.numpy().data))


def _write_entry(path: Path, tensor: Tensor, metadata: Any = None) -> None:
    tensor, text = tensor.contiguous(), json.dumps(metadata)
    checksums = {"metadata_checksum": _compute_checksum(text), "tensor_checksum": _compute_checksum(tensor)}
    with open_atomic(path) as file:
        file.write(save({"tensor": tensor}, {"metadata": text, **checksums}))


def _read_entry(path: Path, part: str) -> Any:
    """Return only the `part` of the file at `path`: "tensor" or "metadata"."""
    with safe_open(path, "pt") as file:
        content = file.get_tensor(part).clone() if part == "tensor" else file.metadata()[part]
        if _compute_checksum(content) != file.metadata()[f"{part}_checksum"]:
            raise ValueError(f"the {part} in {path} does not match its checksum")
    return content if part == "tensor" else json.loads(content)


def _read_or_create(path: Path, part: str, create_entry: Callable[[], tuple[Tensor, Any]]) -> Any:
    with suppress(*READ_ERRORS):
        return _read_entry(path, part)
    tensor, metadata = create_entry()
    _write_entry(path, tensor, metadata)
    return tensor if part == "tensor" else metadata


def get_cached_features(cache_directory: Path, dino: Dino, frames: Tensor) -> Tensor:
    """Return `dino(frames)`, which can take longer than sampling `frames`."""
    content_hash = hashlib.sha256(frames.contiguous().numpy().data).digest()
    name = compute_digest(CACHE_VERSION, dino.name, frames.shape, content_hash)
    path = cache_directory / "features" / f"{name}.safetensors"
    return _read_or_create(path, "tensor", lambda: (dino(frames).half(), None)).float()


class SampleCache:
    """The samples of `contender`. Creating it runs the warm-up. Without a VAE, nothing is stored.

    A cache key does not change with a model file or a node pack. A directory is therefore used only if its stored
    warm-up image equals the new one.
    """

    def __init__(self, cache_directory: Path, runner: Runner, contender: Contender) -> None:
        self.runner, self.contender = runner, contender
        # Two steps identify the baseline's weights as well as a whole run does.
        warmup_contender = replace(contender, overrides={"steps": 2}) if contender is runner.baseline else contender
        warmup, _ = runner.sample_case(warmup_contender, WARMUP_CASE)
        if not runner.vae:
            return
        settings, overrides = replace(runner.settings, count=1, seed=0), sorted(contender.overrides.items())
        name = compute_digest(CACHE_VERSION, runner.machine, settings, contender.cache_key, overrides)
        for index in count():
            self.directory = cache_directory / f"{name}-{index}"
            if not self.directory.exists():
                _write_entry(self.directory / "warm-up.safetensors", warmup)
            with suppress(*READ_ERRORS):  # without its warm-up image, a directory's model is unknown
                stored = _read_entry(self.directory / "warm-up.safetensors", "tensor")
                if stored.shape == warmup.shape and float((stored.float() - warmup).abs().mean()) <= MAX_WARMUP_ERROR:
                    break

    def _get_part(self, case: Case, part: str) -> Any:
        def create_entry() -> tuple[Tensor, Any]:
            frames, timing = self.runner.sample_case(self.contender, case)
            return frames, asdict(timing)

        return _read_or_create(self.directory / f"{compute_digest(case)}.safetensors", part, create_entry)

    def get_timing(self, case: Case) -> Timing:
        if not self.runner.vae:
            return self.runner.sample_case(self.contender, case)[1]
        return Timing(**self._get_part(case, "metadata"))

    def get_frames(self, case: Case) -> Tensor:
        return self._get_part(case, "tensor")
