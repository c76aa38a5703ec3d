"""Mini-FLUX in the forms of real base models: half precision, quantized, offloaded, and with a LoRA."""

import asyncio
import os
from functools import cache
from pathlib import Path

import comfy.model_management
import comfy.ops
import comfy.sd
import nodes
import pytest
import torch

from ddit_core.demo.families import MINI_FAMILIES
from ddit_core.demo.models import build_mini_config, load_mini_weights, load_model
from ddit_core.models.base import FAMILY_ATTACHMENT

from .graphs import execute_node, generate_noise, relax_resolution_limits


@cache
def load_node_pack(name):
    """Load the node pack `name` from the directory DDIT_TEST_PACKS, or skip the test."""
    directory = Path(os.environ.get("DDIT_TEST_PACKS", "missing"), name)
    if not directory.is_dir():
        pytest.skip(f"{name} is not in DDIT_TEST_PACKS")
    assert asyncio.run(nodes.load_custom_node(str(directory)))


class PackedOps(comfy.ops.manual_cast):
    """Like GGUF's layers: `weight` is bytes that only the layer itself can read."""

    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            packed = state[f"{prefix}weight"].half().flatten().view(torch.uint8)
            self.weight, self.bias = (torch.nn.Parameter(t, False) for t in (packed, state[f"{prefix}bias"].float()))

        def forward(self, x):
            return torch.nn.functional.linear(
                x, self.weight.view(torch.half).view(self.out_features, -1).to(x), self.bias
            )


def load_packed_model(_directory, _monkeypatch):
    config, weights = build_mini_config("mini-flux"), load_mini_weights("mini-flux")
    config.custom_operations = PackedOps
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model(weights, "").load_model_weights(weights, "")
    return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))


def load_gguf_model(directory, monkeypatch):
    load_node_pack("ComfyUI-GGUF")
    import folder_paths
    import gguf

    writer = gguf.GGUFWriter(directory / "mini.gguf", "flux")
    for name, tensor in load_mini_weights("mini-flux").items():
        tensor_type = gguf.GGMLQuantizationType["Q8_0" if "blocks" in name and tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    config = build_mini_config("mini-flux")
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([str(directory)], set()))
    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", lambda *_, **__: config)  # for its two heads
    return execute_node("UnetLoaderGGUF", unet_name="mini.gguf")[0]


def load_offloaded_model(_directory, monkeypatch):
    """Return a model of which ComfyUI loads a third, as on a small GPU. On a CPU it would load all of it."""
    model = apply_random_lora(load_model("mini-flux"))
    load = comfy.model_management.LoadedModel.model_load

    def load_partially(loaded, _memory=0, **options):
        return (
            load(loaded, loaded.model.model_size() // 3, **options)
            if not loaded.model.loaded_size()
            else loaded.model.model
        )

    def load_by_model(loaded, *args, **options):
        return (load_partially if loaded.model.model is model.model else load)(loaded, *args, **options)

    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", load_by_model)
    return model


def apply_random_lora(model):
    layers = {"double_blocks.0.img_mlp.0": (1024, 256), "single_blocks.3.linear2": (256, 1280)}
    lora = {}
    for name, (rows, columns) in layers.items():
        lora[f"diffusion_model.{name}.lora_up.weight"] = generate_noise(rows, 4) * 0.04
        lora[f"diffusion_model.{name}.lora_down.weight"] = generate_noise(4, columns) * 0.04
    return comfy.sd.load_lora_for_models(model, None, lora, 1, 0)[0]


BASE_MODEL_LOADERS = {
    "fp16": lambda *_: load_model("mini-flux", torch.float16),
    "bf16": lambda *_: load_model("mini-flux", torch.bfloat16),
    "fp8": lambda *_: load_model("mini-flux", torch.float8_e4m3fn, torch.float32),
    "packed": load_packed_model,
    "GGUF": load_gguf_model,
    "offloaded": load_offloaded_model,
}


@torch.inference_mode()
def load_base_model(name, directory, monkeypatch):
    model = BASE_MODEL_LOADERS[name](directory, monkeypatch)
    model.set_attachments(FAMILY_ATTACHMENT, MINI_FAMILIES["mini-flux"])
    return relax_resolution_limits(model)


def get_weight_bytes(model):
    """Return the bytes of each parameter of `model`, with no LoRA merged in."""
    comfy.model_management.unload_all_models()
    return [
        torch.Tensor.detach(p).as_subclass(torch.Tensor).flatten().view(torch.uint8).clone()
        for p in model.model.parameters()
    ]
