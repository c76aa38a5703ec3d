"""Saves and loads an adapter as one safetensors file. docs/training.md describes the format."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..ops.shapes import format_patch_scale
from ..utils.errors import DDiTError
from ..utils.files import open_atomic
from .config import AdapterConfig, Architecture
from .layers import Adapter

FORMAT, VERSION = "ddit-adapter", 3  # version 2 lacks the checksum, `lens` and `biases`, and version 1 also `lifter`
# The metadata key of each field. They are part of the format, and must not change.
CONFIG_KEYS = {
    "form": "form", "architecture": "architecture", "rank": "rank", "has_residual": "residual", "min_sigmas": "floors",
    "model_min_sigmas": "model_floors", "sigma_range": "noise_range", "training": "training",
    "upscaler_width": "lifter", "has_learned_resampler": "learned_lens", "bias_sample": "biases",
}  # fmt: skip
ARCHITECTURE_KEYS = {
    "family_name": "family", "hidden_size": "width", "latent_channels": "channels", "input_channels": "inputs",
    "patch_size": "patch", "lora_layers": "layers",
}  # fmt: skip
VERSION_2_DEFAULTS = {"learned_lens": "false", "biases": "[]"}
DEFAULT_METADATA = {"1": VERSION_2_DEFAULTS | {"lifter": "0"}, "2": VERSION_2_DEFAULTS, "3": {}}  # by version


class AdapterError(DDiTError, ValueError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"DDiT cannot use the adapter {path.name}: {cause}.")


def compute_checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    """Return the SHA-256 of `tensors` and of `metadata` without its checksum."""
    digest = hashlib.sha256(json.dumps(metadata | {"checksum": ""}, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_adapter(adapter: Adapter, path: Path) -> None:
    values = asdict(adapter.config)
    values["architecture"] = {ARCHITECTURE_KEYS[name]: value for name, value in values["architecture"].items()}
    metadata = {CONFIG_KEYS[name]: json.dumps(value) for name, value in values.items()}
    metadata["sizes"] = json.dumps(list(map(format_patch_scale, adapter.scale_layers)))
    metadata |= {"format": FORMAT, "version": str(VERSION), "form": adapter.config.form}
    tensors = {key: tensor.to("cpu", torch.float16) for key, tensor in adapter.get_stored_tensors().items()}
    with open_atomic(path) as file:
        file.write(save(tensors, metadata | {"checksum": compute_checksum(metadata, tensors)}))


def load_adapter(path: Path, architecture: Architecture, dtype: torch.dtype = torch.float32) -> Adapter:
    """Return the adapter in `path`. Raise AdapterError if it is damaged, or was not trained for `architecture`."""
    try:
        with safe_open(path, "pt") as file:
            keys, metadata = list(file.keys()), file.metadata() or {}
            config = _parse_config(path, metadata, keys)
            if config.architecture != architecture:
                raise AdapterError(
                    path, f"it was trained for a {config.architecture}, and this model is a {architecture}"
                )
            tensors = {key: file.get_tensor(key) for key in keys}
    except SafetensorError as error:
        with path.open("rb") as raw_file:
            is_html = raw_file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n")[:9].lower().startswith((b"<!doctype", b"<html"))
        cause = "it is a web page" if is_html else f"it is truncated or is not a safetensors file ({error})"
        raise AdapterError(path, f"{cause}. Download or copy it again") from error
    needs_checksum = "checksum" in metadata or metadata["version"] == "3"
    if needs_checksum and metadata.get("checksum") != compute_checksum(metadata, tensors):
        raise AdapterError(path, "it is damaged, as its checksum does not match. Download or copy it again")
    tensors = {key: tensor.to(dtype, copy=True) for key, tensor in tensors.items()}
    with torch.device("meta"):
        adapter = Adapter(config)
    expected_shapes = {key: tensor.shape for key, tensor in adapter.get_stored_tensors().items()}
    if expected_shapes != {key: tensor.shape for key, tensor in tensors.items()}:
        raise AdapterError(path, "it is damaged, as its weights do not match its metadata")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise AdapterError(path, "it is damaged, as some weights are not finite")
    adapter.load_stored_tensors(tensors, assign=True)
    return adapter.requires_grad_(False)


def _parse_config(path: Path, metadata: dict[str, str], tensor_keys: list[str]) -> AdapterConfig:
    if metadata.get("format") != FORMAT:
        if any("lora" in key.lower() for key in tensor_keys):
            raise AdapterError(path, "it is an ordinary LoRA. Move it to the loras folder and use a LoRA loader")
        raise AdapterError(path, "it is not a DDiT adapter")
    if (version := metadata.get("version")) not in DEFAULT_METADATA:
        raise AdapterError(
            path, f"its format version is {version}, and this release reads up to {VERSION}. Update the pack"
        )
    try:
        metadata = metadata | DEFAULT_METADATA[version] | {"form": json.dumps(metadata["form"])}
        values = {name: json.loads(metadata[key]) for name, key in CONFIG_KEYS.items()}
        base = {name: values["architecture"][key] for name, key in ARCHITECTURE_KEYS.items()}
        base["lora_layers"] = {layer: tuple(features) for layer, features in base["lora_layers"].items()}
        for name in ("min_sigmas", "model_min_sigmas"):
            values[name] = {int(scale): float(sigma) for scale, sigma in values[name].items()}
        lowest_sigma, highest_sigma = values["sigma_range"]
        values |= {"architecture": Architecture(**base), "sigma_range": (lowest_sigma, highest_sigma)}
        values |= {name: int(values[name]) for name in ("rank", "upscaler_width")}
        values |= {"training": dict(values["training"]), "bias_sample": tuple(map(float, values["bias_sample"]))}
        return AdapterConfig(**values)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise AdapterError(path, f"its metadata is damaged ({error})") from error
