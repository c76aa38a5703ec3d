"""Loads mini-FLUX through ComfyUI's loader, as a checkpoint in each quantized format that it supports."""

import json
import re
from functools import partial

import comfy.model_detection
import comfy.model_management
import comfy.quant_ops
import comfy.sd
import torch

from ddit_core.demo.models import load_mini_weights, load_model

FP8, FP8_MAX = torch.float8_e4m3fn, 448
HAS_LAYOUT_CLASSES = hasattr(comfy.quant_ops, "get_layout_class")  # ComfyUI 0.3.75 has none


def _list_linear_layers(weights, key_part=""):
    return [key.removesuffix(".weight") for key, weight in weights.items() if weight.ndim == 2 and key_part in key]


def _quantize_to_fp8(weights, weight_scale_name, input_scale_name):
    for layer in _list_linear_layers(weights):
        weight = weights[f"{layer}.weight"].float()
        scale = weight.abs().max().clamp(min=1e-6) / FP8_MAX
        weights[f"{layer}.weight"], weights[f"{layer}.{weight_scale_name}"] = (weight / scale).to(FP8), scale
        weights[f"{layer}.{input_scale_name}"] = torch.tensor(0.1)
    return weights


def _load_weights(weights, monkeypatch, metadata=None, fp8_compute=True, **options):
    """Return the model in `weights`. With `fp8_compute`, ComfyUI selects the kernels of a GPU with fp8 matmul."""
    detect_config = comfy.model_detection.model_config_from_unet

    def detect_with_two_heads(*args, **kwargs):
        config = detect_config(*args, **kwargs)
        config.unet_config["num_heads"] = 2
        return config

    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", detect_with_two_heads)
    if not fp8_compute or comfy.model_management.get_torch_device().type == "cpu":
        monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda *_: fp8_compute)
    return comfy.sd.load_diffusion_model_state_dict(weights, options, metadata)


def load_fp8_fast(_directory, monkeypatch):
    return _load_weights(load_mini_weights("mini-flux"), monkeypatch, dtype=FP8, fp8_optimizations=True)


def load_fp8_scaled(_directory, monkeypatch, fp8_compute=True):
    weights = _quantize_to_fp8(load_mini_weights("mini-flux"), "scale_weight", "scale_input")
    return _load_weights(weights | {"scaled_fp8": torch.zeros(0, dtype=FP8)}, monkeypatch, fp8_compute=fp8_compute)


def _get_quantization_options(format_name):
    """Formats such as w3a8_int8 and w6a8_int8 share one layout class, whose `bits` argument defaults to 4."""
    if match := re.search(r"w(\d)a8_int8", format_name):
        return {"bits": int(match[1])}
    return {"scale": "recalculate"} if format_name.startswith("float8") else {}


def load_mixed_precision(format_name, _directory, monkeypatch):
    weights = load_mini_weights("mini-flux")
    layers = {layer: {"format": format_name} for layer in _list_linear_layers(weights, "blocks" * HAS_LAYOUT_CLASSES)}
    if HAS_LAYOUT_CLASSES:
        layout = comfy.quant_ops.QUANT_ALGOS[format_name]["comfy_tensor_layout"]
        options = _get_quantization_options(format_name)
        for layer in layers:
            weight = comfy.quant_ops.QuantizedTensor.from_float(weights[f"{layer}.weight"].float(), layout, **options)
            weights |= weight.state_dict(f"{layer}.weight")
    else:
        _quantize_to_fp8(weights, "weight_scale", "input_scale")
    return _load_weights(weights, monkeypatch, {"_quantization_metadata": json.dumps({"layers": layers})})


def dequantize_model(model):
    """Return mini-FLUX in float32, with the rounded weights of `model`."""
    dequantized = load_model("mini-flux")
    for key, parameter in dequantized.model.named_parameters():
        path, _, name = key.rpartition(".")
        value = getattr(layer := model.model.get_submodule(path), name)
        value = value.dequantize() if isinstance(value, comfy.quant_ops.QuantizedTensor) else value.float()
        scale = getattr(layer, "scale_weight", None) if name == "weight" else None
        parameter.copy_(value if scale is None else value * scale)
    return dequantized


FORMAT_LOADERS = {
    "fp8 fast": load_fp8_fast,
    "fp8 scaled": load_fp8_scaled,
    "fp8 scaled, slow": partial(load_fp8_scaled, fp8_compute=False),
    **{name: partial(load_mixed_precision, name) for name in comfy.quant_ops.QUANT_ALGOS},
}
