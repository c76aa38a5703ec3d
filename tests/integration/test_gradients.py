"""The trainer's first gradient matches that of float32, in every format of the base model."""

from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import comfy.ldm.flux.math
import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.model_management import InterruptProcessingException
from safetensors.torch import load_file

from ddit_core.demo.families import MINI_FAMILIES
from ddit_core.demo.models import load_model
from ddit_core.demo.prompts import generate_training_prompts
from ddit_core.models.base import FAMILY_ATTACHMENT
from ddit_core.training import differentiable, loop
from ddit_core.training.jobs import train_adapter
from ddit_core.training.settings import TrainingSettings
from ddit_core.training.teacher import Teacher

from . import quantized
from .base_models import BASE_MODEL_LOADERS, apply_random_lora, get_weight_bytes
from .graphs import load_mini, relax_resolution_limits

SETTINGS = {"width": 64, "height": 64, "frames": 1, "sizes": "2p", "floor_2p": 0.97, "cfg": 1, "rank": 4}
SETTINGS |= {"batch_size": 2, "optimizer": "adamw", "checkpoint_every": 1}
QUANTIZED_ERROR_LIMIT = 0.2  # the largest limit in this module


@torch.inference_mode()
def run_training(model, directory, on_progress=None, mini_name="mini-flux", **overrides):
    model.set_attachments(FAMILY_ATTACHMENT, MINI_FAMILIES[mini_name])
    teacher = Teacher(relax_resolution_limits(model), load_mini(mini_name)[1], TrainingSettings(**SETTINGS | overrides))
    return train_adapter(teacher, generate_training_prompts(), directory, on_progress)


def run_first_step(model, directory, **overrides):
    """Return the stored checkpoint of a run that is interrupted after one step."""

    def raise_interrupt(*_):
        raise InterruptProcessingException

    with pytest.raises(InterruptProcessingException):
        run_training(model, directory, raise_interrupt, **overrides)
    return torch.load(directory / "my-adapter.checkpoint", "cpu")


def compute_gradients(model, mini_name="mini-flux", **overrides):
    """Return AdamW's first moments after one step, which are a tenth of the gradients."""
    with TemporaryDirectory() as directory:
        optimizer = run_first_step(model, Path(directory), mini_name=mini_name, **overrides)["optimizer"]
    return [state["exp_avg"] for state in optimizer["state"].values()]


@cache
@torch.inference_mode()
def compute_float32_gradients(mini_name="mini-flux", has_lora=False):
    model = load_model(mini_name)
    return compute_gradients(apply_random_lora(model) if has_lora else model, mini_name)


def compute_relative_error(gradients, expected):
    """Return the mean over the adapter's tensors, so that the first layers count as much as the last."""
    pairs = zip(gradients, expected, strict=True)
    return float(
        torch.stack([(actual - target).norm() / target.norm() for actual, target in pairs if target.any()]).mean()
    )


@pytest.mark.parametrize(("name", "limit"), [("fp16", 0.01), ("bf16", 0.05), ("packed", 0.01), ("GGUF", 0.05)])
def test_gradient_matches_float32_in_each_precision(name, limit, tmp_path, monkeypatch):
    expected = compute_float32_gradients()
    with torch.inference_mode():
        model = BASE_MODEL_LOADERS[name](tmp_path, monkeypatch)
    original_weights = get_weight_bytes(model)
    assert compute_relative_error(compute_gradients(model), expected) < limit
    assert all(map(torch.equal, original_weights, get_weight_bytes(model)))


@pytest.mark.parametrize("name", ["fp8", *quantized.FORMAT_LOADERS])
def test_quantized_gradient_matches_dequantized_model(name, tmp_path, monkeypatch):
    """The targets still come from ComfyUI's quantized kernels, which round the activations too."""
    with torch.inference_mode():
        model = (BASE_MODEL_LOADERS | quantized.FORMAT_LOADERS)[name](tmp_path, monkeypatch)
        dequantized = quantized.dequantize_model(model)
    assert compute_relative_error(compute_gradients(model), compute_gradients(dequantized)) < QUANTIZED_ERROR_LIMIT


def test_error_limits_reject_gradient_without_attention(monkeypatch):
    expected = compute_float32_gradients()
    monkeypatch.setattr(differentiable, "attention_pytorch", torch.no_grad(attention.attention_pytorch))
    assert compute_relative_error(compute_gradients(load_model("mini-flux")), expected) > QUANTIZED_ERROR_LIMIT


def test_wan_gradient_in_fp16_matches_float32():
    with torch.inference_mode():
        model = load_model("mini-wan", torch.float16)
    assert compute_relative_error(compute_gradients(model, "mini-wan"), compute_float32_gradients("mini-wan")) < 0.01


def test_overflow_repeats_step_at_lower_loss_scale_and_run_resumes_with_it(tmp_path, monkeypatch):
    with torch.inference_mode():
        model = load_model("mini-flux", torch.float16)
    monkeypatch.setattr(loop, "INITIAL_LOSS_SCALE", 2.0**32)
    checkpoint = run_first_step(model, tmp_path, steps=2)
    assert checkpoint["loss_scale"] in [2.0**32 / 4**count for count in range(1, 16)]
    assert {float(state["step"]) for state in checkpoint["optimizer"]["state"].values()} == {1}
    expected = load_file(run_training(model, tmp_path, steps=2, name="uninterrupted").path)
    monkeypatch.setattr(loop, "INITIAL_LOSS_SCALE", 1)  # the stored scale replaces it
    actual = load_file(run_training(model, tmp_path, steps=2).path)
    assert all(torch.equal(actual[key], weight) for key, weight in expected.items())


def test_attention_kernel_without_backward_is_bypassed(monkeypatch):
    expected = compute_float32_gradients()
    kernel = attention.wrap_attn(torch.no_grad(attention.attention_pytorch.__wrapped__))
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", kernel)
    assert compute_relative_error(compute_gradients(load_model("mini-flux")), expected) < 0.001


def test_layer_without_backward_is_named_in_error():
    model = load_model("mini-flux")
    layer = model.model.diffusion_model.single_blocks[2].linear1
    layer.__class__ = type("FastLinear", (type(layer),), {"forward": torch.no_grad(type(layer).forward)})
    with pytest.raises(RuntimeError, match="FastLinear layers pass no gradient"):
        compute_gradients(model)


@pytest.fixture
def load_device(monkeypatch):
    """Return the GPU, or else cpu:0, to which ComfyUI then copies offloaded weights through its stream buffers."""
    if (device := comfy.model_management.get_torch_device()).type != "cpu":
        return device
    device, cast_bias_weight = torch.device("cpu", 0), comfy.ops.cast_bias_weight

    class Stream(nullcontext):
        def wait_stream(self, _):
            pass

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", partial(cast_bias_weight, device=device))
    monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", 2)
    monkeypatch.setattr(comfy.model_management, "STREAMS", {device: [Stream(), Stream()]})
    monkeypatch.setattr(comfy.model_management, "STREAM_CAST_BUFFERS", {}, raising=False)
    monkeypatch.setattr(comfy.ops, "args", SimpleNamespace(**vars(comfy.ops.args) | {"cuda_malloc": False}))
    return device


@pytest.mark.parametrize("checkpointing", [True, False])
def test_gradient_of_offloaded_model_with_lora_matches_float32(checkpointing, load_device, tmp_path, monkeypatch):
    expected = compute_float32_gradients(has_lora=True)
    with torch.inference_mode():
        model = BASE_MODEL_LOADERS["offloaded"](tmp_path, monkeypatch)
    model.load_device = load_device
    assert compute_relative_error(compute_gradients(model, gradient_checkpointing=checkpointing), expected) < 0.001
