"""Checkpoints: resuming, the settings that must match, the stored keys and write errors."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import comfy.model_management
import comfy.sd
import folder_paths
import pytest
import torch
from comfy.model_management import InterruptProcessingException
from safetensors import safe_open
from safetensors.torch import load_file

from ddit_core.demo import ADAPTERS_DIRECTORY
from ddit_core.training.settings import TrainingSettings

from .graphs import execute_node, generate_noise, load_mini
from .minimal_model import MINIMAL_SETTINGS, build_minimal_inputs, create_minimal_model
from .test_learned_resampler import CHECKPOINT, TRAINING_SETTINGS
from .test_training import have_equal_weights, raise_interrupt

STORED_DIRECTORY = Path(__file__).with_name("stored")
# Each stored setting, with a value that differs from the stored checkpoint's. The keys are literal: a renamed field
# would pass the resume check, which ignores a key that one side lacks.
CHANGED_SETTINGS = {
    "width": 192, "height": 192, "steps": 5, "form": "paper", "sizes": "2p", "rank": 2, "residual": False,
    "all_noise_levels": True, "floor_2p": 0.9, "floor_4p": 0.9, "cfg": 3.0, "frames": 5, "batch_size": 3,
    "optimizer": "prodigy", "learning_rate": 0.02, "reuse": 2, "seed": 1, "cache_mb": 1024, "guidance": 2.0,
}  # fmt: skip
MUTABLE_SETTINGS = {"name", "checkpoint_every", "gradient_checkpointing", "lifter_steps"}
TRAINING_CONFIG_KEYS = {*CHANGED_SETTINGS, "model", "LoRAs", "prompts", "processes"}


def train_minimal_model(model=None, **settings):
    return execute_node("DDiTTrainer", **build_minimal_inputs(model) | MINIMAL_SETTINGS | settings)


def count_steps(path):
    return len(torch.load(path)["losses"])


def test_interrupt_within_step_saves_previous_steps(adapter_directory, step_actions):
    step_actions[1] = comfy.model_management.interrupt_current_processing
    with pytest.raises(InterruptProcessingException):
        train_minimal_model()
    assert count_steps(adapter_directory / "old.checkpoint") == 1
    train_minimal_model()
    train_minimal_model(name="uninterrupted")
    assert have_equal_weights(adapter_directory, "old", "uninterrupted")


@pytest.mark.parametrize("step", [5, 20, 30], ids=["sampling", "VAE", "fitting"])
def test_upscaler_training_resumes_after_interrupt(step, adapter_directory, step_actions, caplog):
    def train_with_vae():
        train_minimal_model(vae=load_mini("mini-flux")[2], width=64, height=64, steps=1, floor_2p=0.99, lifter_steps=8)

    step_actions[step] = raise_interrupt
    with pytest.raises(InterruptProcessingException):
        train_with_vae()
    step_actions[step] = lambda: pytest.fail("the run restarted")
    step_actions[step + 1] = lambda: step_actions.clear()
    train_with_vae()
    assert not step_actions and "the latent upscaler was left out" in caplog.text


@pytest.mark.parametrize("name", ["mini-flux", "Mini-Wan.safetensors", "sub/existing"])
def test_name_collision_with_other_directory_is_refused(name, adapter_directory, tmp_path_factory):
    (extra := tmp_path_factory.mktemp("extra") / "sub").mkdir()
    shutil.copy(STORED_DIRECTORY / "old.safetensors", extra / "existing.safetensors")
    folder_paths.add_model_folder_path("ddit", str(extra.parent))
    with pytest.raises(RuntimeError, match="would hide it"):
        train_minimal_model(name=name)
    assert folder_paths.get_full_path("ddit", "mini-flux.safetensors") == str(
        ADAPTERS_DIRECTORY / "mini-flux.safetensors"
    )


def test_finished_adapter_is_returned_for_same_settings_and_never_overwritten(adapter_directory, step_actions):
    train_minimal_model()
    original_bytes = (adapter_directory / "old.safetensors").read_bytes()
    step_actions[1] = lambda: pytest.fail("the run restarted")
    model, chart = train_minimal_model(checkpoint_every=1)
    assert model.get_additional_models_with_key("ddit") and chart.shape[-1] == 3
    for overrides in ({"steps": 5}, {"guidance": 2}, {"prompts": "a\nb"}):
        with pytest.raises(RuntimeError, match=rf"already exists.*\((other )?{next(iter(overrides))}"):
            train_minimal_model(**overrides)
    assert (adapter_directory / "old.safetensors").read_bytes() == original_bytes


def create_model_with_loras(*loras):
    model, layer = create_minimal_model(), "diffusion_model.double_blocks.0.img_mlp.0"
    for seed, strength in loras:
        lora = {
            f"{layer}.lora_up.weight": generate_noise(16, 2, seed=seed),
            f"{layer}.lora_down.weight": generate_noise(2, 8),
        }
        model = comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]
    return model


def test_run_resumes_only_with_same_loras(adapter_directory, step_actions):
    step_actions[2] = raise_interrupt
    with pytest.raises(InterruptProcessingException):
        train_minimal_model(create_model_with_loras((1, 0.1), (2, 0.1)), checkpoint_every=2)
    for loras in [(3, 0.1), (2, 0.1)], [(1, 0.2), (2, 0.1)], [(1, 0.1)]:
        with pytest.raises(RuntimeError, match="LoRAs was"):
            train_minimal_model(create_model_with_loras(*loras))
    train_minimal_model(create_model_with_loras((2, 0.1), (1, 0.1)))
    assert (adapter_directory / "old.safetensors").exists()


def test_unwritable_directory_is_reported_before_first_step(adapter_directory, step_actions, monkeypatch):
    (adapter_directory / "taken").write_text("a file, and not a directory")
    step_actions[1] = lambda: pytest.fail("the trainer took a step")
    with pytest.raises(RuntimeError, match=r"Cannot write a\.safetensors in .*taken"):
        train_minimal_model(name="taken/a")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, disk_usage=shutil.disk_usage: disk_usage(path)._replace(free=1000)
    )
    with pytest.raises(RuntimeError, match="the disk has 0 free"):
        train_minimal_model()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
@pytest.mark.parametrize(("filename", "expected_step"), [("old.checkpoint", 2), ("old.safetensors", 4)])
def test_full_disk_is_reported_and_last_checkpoint_resumes(filename, expected_step, adapter_directory, step_actions):
    step_actions[3] = lambda: (adapter_directory / f"{filename}.partial").symlink_to("/dev/full")
    with pytest.raises(RuntimeError, match=rf"Cannot write {filename}.*No space left.*old\.checkpoint is kept"):
        train_minimal_model(checkpoint_every=2)
    assert count_steps(adapter_directory / "old.checkpoint") == expected_step
    train_minimal_model()
    assert [path.name for path in adapter_directory.iterdir()] == ["old.safetensors"]


def test_version_1_checkpoint_resumes_to_stored_adapter(adapter_directory, step_actions):
    train_minimal_model(name="new")
    assert not any(name.startswith("4p") for name in load_file(adapter_directory / "new.safetensors"))
    shutil.copy(STORED_DIRECTORY / "old.checkpoint", adapter_directory)
    step_actions[2] = lambda: pytest.fail("the run restarted")
    train_minimal_model()
    resumed, expected = (
        load_file(directory / "old.safetensors") for directory in (adapter_directory, STORED_DIRECTORY)
    )
    assert resumed.keys() == expected.keys() and expected["4p.embed.weight"].any()
    assert all((resumed[name] - weight).abs().mean() <= 0.02 * weight.abs().mean() for name, weight in expected.items())


def test_version_1_adapter_is_returned_for_its_settings(adapter_directory):
    shutil.copy(STORED_DIRECTORY / "old.safetensors", adapter_directory)
    model, _ = train_minimal_model()
    assert set(model.get_additional_models_with_key("ddit")[0].model.config.min_sigmas) == {4, 2}


def test_every_setting_is_checked_or_mutable():
    assert {field.name for field in fields(TrainingSettings)} == CHANGED_SETTINGS.keys() | MUTABLE_SETTINGS
    assert torch.load(STORED_DIRECTORY / CHECKPOINT)["recipe"].keys() == TRAINING_CONFIG_KEYS


@pytest.mark.parametrize("key", CHANGED_SETTINGS)
def test_stored_checkpoint_is_refused_for_changed_setting(key, adapter_directory):
    shutil.copy(STORED_DIRECTORY / CHECKPOINT, adapter_directory)
    with pytest.raises(RuntimeError, match=rf"other settings \({key} was"):
        train_minimal_model(**TRAINING_SETTINGS | {key: CHANGED_SETTINGS[key]})


def test_stored_checkpoint_is_accepted_for_changed_mutable_settings(adapter_directory):
    shutil.copy(STORED_DIRECTORY / CHECKPOINT, adapter_directory / "renamed.checkpoint")
    overrides = {"name": "renamed", "checkpoint_every": 7, "gradient_checkpointing": False, "lifter_steps": 7}
    train_minimal_model(**TRAINING_SETTINGS | overrides)
    assert "lens.shrinker" in load_file(adapter_directory / "renamed.safetensors")


def test_new_checkpoint_and_adapter_have_stored_keys(adapter_directory, step_actions):
    def train_until(step):
        step_actions[step] = raise_interrupt
        with pytest.raises(InterruptProcessingException):
            train_minimal_model(**inputs)
        return torch.load(adapter_directory / "old.checkpoint")

    inputs = {"vae": load_mini("mini-flux")[2], "width": 64, "height": 64, "lifter_steps": 2, "sizes": "2p"}
    assert train_until(27)["lifter"].keys() == {"estimates", "targets", "step", "weights", "optimizer"}
    checkpoint = train_until(1)
    assert list(checkpoint) == ["format", "version", "recipe", "losses", "adapter", "optimizer", "loss_scale", "lifter"]
    assert (checkpoint["format"], checkpoint["version"], checkpoint["loss_scale"]) == ("ddit-checkpoint", 2, 1)
    assert checkpoint["recipe"].keys() == TRAINING_CONFIG_KEYS and checkpoint["lifter"].keys() == {"tried", "report"}
    stored = torch.load(STORED_DIRECTORY / "old.checkpoint")
    assert list(checkpoint["adapter"]) == [key for key in stored["adapter"] if key.startswith("2p.")]  # and their order
    assert "initial_lr" not in checkpoint["optimizer"]["param_groups"][0]

    train_minimal_model(**inputs)
    with safe_open(adapter_directory / "old.safetensors", "pt") as file:
        metadata = file.metadata()
    assert metadata.keys() == {
        "format", "version", "form", "checksum", "architecture", "biases", "sizes", "rank", "residual", "lifter",
        "learned_lens", "floors", "model_floors", "noise_range", "training",
    }  # fmt: skip
    training = json.loads(metadata["training"])
    assert training.keys() == TRAINING_CONFIG_KEYS | {"lifter_steps", "lifter_error", "held_out_error", "loss"}
    assert training["lifter_error"].keys() == {"lifter", "DCT"} and training["loss"].keys() == {"2p"}
    assert training["held_out_error"]["2p"].keys() == {"adapter", "built-in"}
