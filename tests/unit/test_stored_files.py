"""Every later release must load the files that earlier releases wrote. Never regenerate them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from ddit_core.adapter.config import AdapterConfig, Architecture
from ddit_core.adapter.file import AdapterError, load_adapter
from ddit_core.adapter.layers import Adapter
from ddit_core.training.checkpoint import load_checkpoint
from ddit_core.training.optimizer import create_optimizer
from ddit_core.utils.errors import DDiTError
from ddit_core.utils.files import open_atomic

STORED_DIRECTORY = Path(__file__).with_name("stored")
ARCHITECTURE = Architecture("FLUX", 4, 1, 1, 2, {"blocks.0.ffn": (4, 6)})
CONFIG = AdapterConfig("matched", ARCHITECTURE, 2, True, {2: 0.9}, {4: 0.97, 2: 0.92}, (0.89, 1.0), {"steps": 3})
LORA_PREFIX = "2p.base_model.model.blocks.0.ffn"
TENSOR_KEYS = ["2p.size_vector", "2p.embed.weight", "2p.residual.weight", "2p.de_embed.weight", "2p.de_embed.bias"]
TENSOR_KEYS += [f"{LORA_PREFIX}.lora_A.weight", f"{LORA_PREFIX}.lora_B.weight"]


def assert_tensors_hold_indices(adapter):
    """Assert that each tensor of `adapter` is filled with the index of its key in TENSOR_KEYS."""
    assert {name: tensor.unique().item() for name, tensor in adapter.get_stored_tensors().items()} == {
        name: index for index, name in enumerate(TENSOR_KEYS)
    }


def test_version_1_adapter_loads():
    adapter = load_adapter(STORED_DIRECTORY / "adapter-1.safetensors", ARCHITECTURE)
    assert adapter.config == CONFIG
    assert_tensors_hold_indices(adapter)


def test_version_2_adapter_loads():
    adapter = load_adapter(STORED_DIRECTORY / "adapter-2.safetensors", ARCHITECTURE)
    assert adapter.config == replace(CONFIG, upscaler_width=2)
    assert [layer.weight.unique().item() for layer in adapter.latent_upscaler.layers] == list(range(10, 18))
    adapter.latent_upscaler = None
    assert_tensors_hold_indices(adapter)


def test_version_3_adapter_loads():
    adapter = load_adapter(STORED_DIRECTORY / "adapter-3.safetensors", ARCHITECTURE)
    assert adapter.config == replace(CONFIG, upscaler_width=2, has_learned_resampler=True, bias_sample=(0.5, -1.25))
    assert [layer.weight.unique().item() for layer in adapter.learned_resampler.latent_upscaler.layers] == list(
        range(20, 28)
    )
    assert [
        adapter.learned_resampler.downscale_kernel.unique().item(),
        adapter.learned_resampler.skip.weight.unique().item(),
    ] == [30, 31]
    adapter.latent_upscaler = adapter.learned_resampler = None
    assert_tensors_hold_indices(adapter)


@pytest.mark.parametrize(("name", "moment"), [("adamw-1", "exp_avg"), ("prodigy-1", "s"), ("adamw-2", "exp_avg")])
def test_stored_checkpoint_loads(name, moment):
    adapter = Adapter(CONFIG)
    optimizer = create_optimizer(name[:-2], list(adapter.parameters()), learning_rate=0)
    state = load_checkpoint(STORED_DIRECTORY / f"{name}.checkpoint", {"steps": 3, "a setting of a later release": 0})
    adapter.load_stored_tensors(state.adapter)
    optimizer.load_state_dict(state.optimizer)
    assert (state.losses, state.patch_scales) == ([{2: 0.5}], [2])
    assert (state.loss_scale, state.upscaler) == ((4, {"tried": 9}) if name.endswith("2") else (0, {}))
    assert_tensors_hold_indices(adapter)
    assert all(optimizer.state[parameter][moment].all() for parameter in adapter.parameters())


def iter_corrupted_files(name, directory):
    """Yield copies of the stored file `name` in `directory`, each with one bit flipped, at about 300 offsets."""
    original, path = (STORED_DIRECTORY / name).read_bytes(), directory / name
    for index in range(0, len(original), len(original) // 300 | 1):
        path.write_bytes(original[:index] + bytes([original[index] ^ 1 << index % 8]) + original[index + 1 :])
        yield path


def test_flipped_bit_in_adapter_is_detected(tmp_path):
    for path in iter_corrupted_files("adapter-3.safetensors", tmp_path):
        with pytest.raises(AdapterError):
            load_adapter(path, ARCHITECTURE)
    path.write_bytes((STORED_DIRECTORY / path.name).read_bytes().replace(b'"version":"3"', b'"version":"2"'))
    with pytest.raises(AdapterError, match="checksum"):
        load_adapter(path, ARCHITECTURE)


@pytest.mark.parametrize("name", ["adamw-1.checkpoint", "adamw-2.checkpoint"])
def test_flipped_bit_in_checkpoint_is_detected_or_has_no_effect(name, tmp_path):
    original = repr(load_checkpoint(STORED_DIRECTORY / name, {}))
    for path in iter_corrupted_files(name, tmp_path):
        with suppress(DDiTError):
            assert repr(load_checkpoint(path, {})) == original


def test_failed_write_keeps_existing_file(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), open_atomic(tmp_path / "a") as file:
        file.write(b"half")
        file.write(1 / 0)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
