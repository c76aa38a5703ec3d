"""Adapters and checkpoints with a learned resampler, which release 0.3.0 trained and later releases only load.

That release wrote `stored/learned-resampler*` for the minimal model, with `TRAINING_SETTINGS`, the mini VAE and a
latent upscaler of width 8. The checkpoint is from step 2 of 4. Never regenerate these files.
"""

import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ddit_core.adapter.adapted_model import get_architecture
from ddit_core.adapter.file import load_adapter, save_adapter
from ddit_core.models.base import get_model_family

from .graphs import (
    Graph,
    apply_ddit_loader,
    capture_inputs,
    compute_normalized_mse,
    execute_node,
    generate_noise,
    import_pack_module,
    load_mini,
    relax_resolution_limits,
    set_cond_values,
    set_vae_cost,
)
from .minimal_model import MINIMAL_SETTINGS, build_minimal_inputs, create_minimal_model
from .tiny_models import build_random_prompt

STORED_DIRECTORY = Path(__file__).with_name("stored")
NAME = "learned-resampler"
ADAPTER, CHECKPOINT = f"{NAME}.safetensors", f"{NAME}.checkpoint"
TRAINING_SETTINGS = MINIMAL_SETTINGS | {"name": NAME, "lifter_steps": 600, "learning_rate": 0.01, "cfg": 2.0}
ROUNDING_NMSE_LIMIT = 1e-6
RESAMPLER_MODULE = import_pack_module("adapter.learned_resampler")


@pytest.fixture
def graph(adapter_directory):
    """Return the graph that sampled the stored latents, with the stored adapter installed."""
    shutil.copy(STORED_DIRECTORY / ADAPTER, adapter_directory)
    return Graph(
        create_minimal_model(), build_random_prompt(1), build_random_prompt(2), (1, 16, 16, 16), steps=20, cfg=2.0
    )


def load_stored_adapter():
    return load_adapter(STORED_DIRECTORY / ADAPTER, get_architecture(get_model_family(create_minimal_model())))


def save_upscaler_only_adapter(directory):
    """Save the stored adapter without its resampler, and return the file name."""
    adapter = load_stored_adapter()
    adapter.learned_resampler, adapter.config = None, replace(adapter.config, has_learned_resampler=False)
    save_adapter(adapter, directory / "upscaler.safetensors")
    return "upscaler.safetensors"


def get_loaded_adapter(model):
    return model.get_additional_models_with_key("ddit")[0].model


def run_trainer(**overrides):
    """Return the trainer node's output model."""
    inputs = build_minimal_inputs() | TRAINING_SETTINGS | {"vae": load_mini("mini-flux")[2]} | overrides
    return execute_node("DDiTTrainer", **inputs)[0]


@pytest.mark.parametrize(
    ("key", "preset", "overrides"),
    [
        ("draft", "draft", {}),
        ("odd_batch", "fast", {"latent": torch.zeros(2, 16, 10, 13)}),
    ],
)
def test_stored_adapter_reproduces_release_latent(key, preset, overrides, graph, adapter_directory):
    expected = load_file(STORED_DIRECTORY / f"{NAME}-latents.safetensors")[key]
    latent, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, preset, ADAPTER), **overrides)
    assert compute_normalized_mse(latent, expected) < ROUNDING_NMSE_LIMIT and not trace.notes
    without_resampler = graph.sample_with_ksampler(
        apply_ddit_loader(graph.model, preset, save_upscaler_only_adapter(adapter_directory)), **overrides
    )
    assert compute_normalized_mse(without_resampler, expected) > 1000 * ROUNDING_NMSE_LIMIT


def test_batch_item_equals_single_image(graph):
    model = apply_ddit_loader(graph.model, "draft", ADAPTER)
    batch = graph.sample_with_ksampler(model, latent=torch.zeros(3, 16, 16, 16))
    assert (
        compute_normalized_mse(batch[:1], graph.sample_with_ksampler(model))
        < ROUNDING_NMSE_LIMIT
        < compute_normalized_mse(batch[1], batch[0])
    )


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_diverging_resampler_falls_back_to_full_resolution(sampler, graph, adapter_directory, monkeypatch):
    adapter = load_stored_adapter()
    # These input channels hold (1 - sigma) * x, which is 0 at the first step.
    adapter.learned_resampler.skip.weight[:, 64:80] = 100 * generate_noise(8, 16, 3, 3)
    save_adapter(adapter, adapter_directory / "diverging.safetensors")
    model = apply_ddit_loader(graph.model, "draft", "diverging.safetensors")
    expected_std = pytest.approx(float(graph.sample_with_ksampler(sampler_name=sampler).std()), rel=0.3)
    latent, trace = graph.sample_with_trace(model, sampler_name=sampler)
    assert "Large patches end early: the adapter's upscaler diverged" in trace.summary and trace.counts["2p"]
    assert float(latent.std()) == expected_std
    monkeypatch.setattr(RESAMPLER_MODULE, "MAX_NORM_RATIO", math.inf)
    assert float(graph.sample_with_ksampler(model, sampler_name=sampler).std()) != expected_std


@pytest.mark.parametrize(("cfg", "uses_resampler"), [(4.0, True), (4.1, False)])
def test_only_latent_upscaler_is_used_above_twice_training_cfg(cfg, uses_resampler, graph, adapter_directory):
    latent, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, "draft", ADAPTER), cfg=cfg)
    upscaler_only = graph.sample_with_ksampler(
        apply_ddit_loader(graph.model, "draft", save_upscaler_only_adapter(adapter_directory)), cfg=cfg
    )
    assert ("learned resampler" if uses_resampler else "latent upscaler") in trace.upscaler_name
    assert torch.equal(latent, upscaler_only) != uses_resampler
    assert ("high CFG" in trace.summary) != uses_resampler


@pytest.mark.parametrize("shape", [(1, 16, 16, 16), (2, 16, 18, 23)])
def test_resampler_is_not_used_with_reference_latent(shape, graph, monkeypatch):
    has_vae = shape[0] == 1  # with a VAE, a size that is no multiple of 4 would not use the adapter at all
    vae = load_mini("mini-flux")[2] if has_vae else None
    model = apply_ddit_loader(
        relax_resolution_limits(set_vae_cost(graph.model)),
        adapter=ADAPTER,
        vae=vae,
        mode="manual",
        manual="14x2p, 6xp",
        budget=0,
    )
    resampler_class = RESAMPLER_MODULE.LearnedResampler
    calls, upscale = [], resampler_class.upscale_denoised
    monkeypatch.setattr(resampler_class, "upscale_denoised", lambda *args: calls.append(None) or upscale(*args))
    with capture_inputs(get_loaded_adapter(model).latent_upscaler) as upscaler_inputs:
        latent, trace = graph.sample_with_trace(model, latent=torch.zeros(shape))
    assert latent.shape == shape and calls and not upscaler_inputs and not trace.notes
    calls.clear()
    positive = set_cond_values(graph.positive, reference_latents=[generate_noise(*shape)])
    with capture_inputs(get_loaded_adapter(model).latent_upscaler) as upscaler_inputs:
        _, trace = graph.sample_with_trace(model, latent=torch.zeros(shape), positive=positive)
    assert bool(upscaler_inputs) == has_vae
    assert "layers are not used with" in trace.summary and trace.counts["2p"] and not calls


@pytest.mark.parametrize("overrides", [{}, {"vae": None}], ids=["with VAE", "without VAE"])
def test_stored_checkpoint_is_exported_with_all_weights(
    overrides, graph, adapter_directory, step_actions, caplog, monkeypatch
):
    (adapter_directory / ADAPTER).unlink()
    shutil.copy(STORED_DIRECTORY / CHECKPOINT, adapter_directory)
    step_actions.update(dict.fromkeys(range(1, 5), lambda: pytest.fail("the trainer took a step")))
    config = get_loaded_adapter(run_trainer(**overrides)).config
    step_actions.clear()
    expected, exported = torch.load(STORED_DIRECTORY / CHECKPOINT)["adapter"], load_file(adapter_directory / ADAPTER)
    assert exported.keys() == expected.keys() and exported["lens.skip.weight"].any()
    assert all(torch.equal(exported[name], weight.half()) for name, weight in expected.items())
    assert asdict(replace(config, training={})) == asdict(replace(load_stored_adapter().config, training={}))
    assert f"Saved {ADAPTER}. WARNING: it has a learned resampler" in caplog.text and "step 2 of 4" in caplog.text
    assert (adapter_directory / CHECKPOINT).read_bytes() == (STORED_DIRECTORY / CHECKPOINT).read_bytes()
    model = apply_ddit_loader(graph.model, "draft", ADAPTER)
    monkeypatch.setattr(RESAMPLER_MODULE, "MAX_NORM_RATIO", math.inf)  # the weights of step 2 exceed the limit
    assert graph.sample_with_trace(model)[1].counts["2p"]
    run_trainer(**overrides)
    assert "was trained already" in caplog.text and caplog.text.count("step 2 of 4") == 2


def test_stored_checkpoint_is_refused_for_other_settings(adapter_directory):
    shutil.copy(STORED_DIRECTORY / CHECKPOINT, adapter_directory)
    with pytest.raises(RuntimeError, match="steps was 4"):
        run_trainer(steps=5)
    assert not (adapter_directory / ADAPTER).exists()


def test_stored_adapter_is_returned_for_its_settings(graph, adapter_directory, caplog):
    assert get_loaded_adapter(run_trainer()).learned_resampler
    assert "was trained already, with these settings. WARNING: it has a learned resampler" in caplog.text
    assert (adapter_directory / ADAPTER).read_bytes() == (STORED_DIRECTORY / ADAPTER).read_bytes()
