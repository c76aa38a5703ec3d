"""Sampling with trained adapters, and their files."""

import copy
import gc
import json
import weakref
from functools import partial
from types import MethodType

import comfy.model_management
import folder_paths
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from utils.extra_config import load_extra_path_config

from ddit_core.adapter.adapted_model import get_architecture
from ddit_core.adapter.config import AdapterConfig
from ddit_core.adapter.directory import load_adapter_for_model
from ddit_core.adapter.file import compute_checksum, load_adapter, save_adapter
from ddit_core.adapter.layers import Adapter
from ddit_core.demo import ADAPTERS_DIRECTORY
from ddit_core.models.base import get_model_family

from .graphs import (
    apply_ddit_loader,
    apply_manual_schedule,
    build_mini_flux_graph,
    build_mini_wan_graph,
    capture_inputs,
    compute_normalized_mse,
    count_low_resolution_steps,
    generate_noise,
    get_node_inputs,
    load_mini,
    sample_advanced,
    set_cond_values,
)
from .quality import assert_similar
from .tiny_models import IMAGE_SHAPE, VIDEO_SHAPE, build_tiny_graph

MIN_SIGMAS = {4: 0.97, 2: 0.9}


def save_random_adapter(
    model, directory, form="matched", key_part="", scale=0.05, min_sigmas=MIN_SIGMAS, name="random.safetensors"
):
    """Save an adapter that is random where a key contains `key_part` and zero elsewhere. Return its `name`."""
    adapter = Adapter(
        AdapterConfig(form, get_architecture(get_model_family(model)), 4, True, min_sigmas, {4: 1, 2: 1}, (0.5, 1))
    )
    for index, (key, tensor) in enumerate(adapter.state_dict().items()):
        tensor.copy_(generate_noise(*tensor.shape, seed=index) * scale * (key_part in key))
    save_adapter(adapter, directory / name)
    return name


@pytest.mark.parametrize("name", ["FLUX.1 dev", "Wan T2V"])
def test_untrained_matched_adapter_equals_built_in(name, adapter_directory):
    graph = build_tiny_graph(name)
    zero_adapter = save_random_adapter(graph.model, adapter_directory, scale=0)
    models = [apply_manual_schedule(graph.model, "1x4p, 1x2p", adapter) for adapter in (zero_adapter, "built-in")]
    latent = torch.zeros(*graph.shape[:-2], 19, 13)
    assert torch.equal(*(graph.sample_with_ksampler(model, steps=4, latent=latent) for model in models))


@pytest.mark.parametrize("name", ["FLUX.1 dev", "Wan T2V"])
@pytest.mark.parametrize("form", ["matched", "paper"])
@pytest.mark.parametrize("key_part", [".embed", "size_vector", "lora", "residual", "de_embed"])
def test_each_layer_affects_only_low_resolution_steps(key_part, form, name, adapter_directory):
    graph = build_tiny_graph(name)
    zero_adapter = save_random_adapter(graph.model, adapter_directory, form, scale=0, name="zeros.safetensors")
    adapter = save_random_adapter(graph.model, adapter_directory, form, key_part)
    sample = partial(graph.sample_with_ksampler, steps=2, latent=torch.zeros(*graph.shape[:-2], 17, 13))
    latents = [sample(apply_manual_schedule(graph.model, "1x4p, 1x2p", item)) for item in (adapter, zero_adapter)]
    assert compute_normalized_mse(*latents) > 1e-8
    assert torch.equal(sample(apply_manual_schedule(graph.model, "1xp", adapter)), sample())


def test_replaced_forward_uses_adapter_or_falls_back(adapter_directory, monkeypatch):
    graph = build_tiny_graph("FLUX.1 dev")
    network = graph.model.model.diffusion_model
    model = apply_manual_schedule(graph.model, "1x2p", save_random_adapter(graph.model, adapter_directory))
    expected, original = graph.sample_with_ksampler(model, steps=2), network.forward_orig
    monkeypatch.setitem(vars(network), "saved", original)
    bound = MethodType(lambda self, *args, **kwargs: self.saved(*args, **kwargs), network)
    monkeypatch.setitem(vars(network), "forward_orig", bound)
    assert torch.equal(graph.sample_with_ksampler(model, steps=2), expected)
    monkeypatch.setitem(vars(network), "forward_orig", lambda *args, **kwargs: original(*args, **kwargs))
    latent, trace = graph.sample_with_trace(model, steps=2)
    assert torch.equal(latent, graph.sample_with_ksampler(steps=2)) and "another node's patch" in trace.summary


def test_paper_form_positions_tokens_at_patch_centers(adapter_directory):
    graph = build_tiny_graph("FLUX.1 dev")
    model = apply_manual_schedule(graph.model, "1x4p", save_random_adapter(graph.model, adapter_directory, "paper"))
    with capture_inputs(graph.model.model.diffusion_model.pe_embedder) as positions:
        _, trace = graph.sample_with_trace(model, steps=1, latent=torch.zeros(1, 16, 17, 8))
    assert positions[0][0, 6:, 1:].tolist() == [[1.5, 1.5], [5.5, 1.5], [9.5, 1.5]] and trace.steps[0].token_count == 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("FLUX.1 dev", {"reference_latents": [generate_noise(1, 16, 9, 9)]}),
        ("FLUX.1 Fill", {"concat_latent_image": generate_noise(*IMAGE_SHAPE)}),
        ("Wan I2V", {"concat_latent_image": generate_noise(*VIDEO_SHAPE)}),
        ("Wan T2V", {"time_dim_concat": generate_noise(*VIDEO_SHAPE)}),
        ("Wan VACE", {}),
    ],
)
def test_adapter_runs_with_image_conditions(name, values, adapter_directory):
    graph = build_tiny_graph(name)
    model = apply_manual_schedule(graph.model, "1x2p", save_random_adapter(graph.model, adapter_directory))
    _, trace = graph.sample_with_trace(model, positive=set_cond_values(graph.positive, **values), cfg=1, steps=2)
    assert trace.counts == {"2p": 2}


def test_adapter_sets_patch_scales_and_min_sigmas(adapter_directory):
    graph = build_mini_flux_graph(128)
    name = save_random_adapter(graph.model, adapter_directory, min_sigmas={2: 0.7}, scale=0)
    _, trace = graph.sample_with_trace(apply_ddit_loader(graph.model, adapter=name, budget=0, threshold=9))
    assert {step.patch_scale for step in trace.steps} == {2, 1}
    assert 0.7 < min(step.sigma for step in trace.steps if step.patch_scale == 2) < 0.77
    _, trace = graph.sample_with_trace(apply_manual_schedule(graph.model, "1x4p", name))
    assert trace.counts == {"2p": 24} and "lacks a size" in trace.summary and "noise level 0.50" in trace.summary


@pytest.mark.parametrize("name", ["FLUX.1 dev", "Wan T2V"])
def test_peft_loads_lora_with_same_output(name, adapter_directory):
    graph = build_tiny_graph(name)
    filename = save_random_adapter(graph.model, adapter_directory, key_part="lora")
    lora = {
        key.removeprefix("2p."): weight.float()
        for key, weight in load_file(adapter_directory / filename).items()
        if key.startswith("2p.base")
    }
    expected = graph.sample_with_ksampler(apply_manual_schedule(graph.model, "1x2p", filename), steps=2)
    with torch.inference_mode():
        config = peft.LoraConfig(
            r=4, lora_alpha=4, target_modules=list(get_architecture(get_model_family(graph.model)).lora_layers)
        )
        network = peft.get_peft_model(copy.deepcopy(graph.model.model.diffusion_model), config)
        assert peft.get_peft_model_state_dict(network).keys() == lora.keys()
        peft.set_peft_model_state_dict(network, lora)
    model = graph.model.clone()
    model.add_object_patch("diffusion_model", network.base_model.model)
    try:
        assert torch.allclose(
            graph.sample_with_ksampler(apply_manual_schedule(model, "1x2p"), steps=2), expected, atol=1e-4
        )
    finally:
        comfy.model_management.unload_all_models()
    assert not torch.allclose(
        graph.sample_with_ksampler(apply_manual_schedule(graph.model, "1x2p"), steps=2), expected, atol=1e-3
    )


def test_comfyui_tracks_and_unloads_adapter_without_reloading_model():
    graph = build_mini_flux_graph(128)
    model = apply_ddit_loader(graph.model, adapter="mini-flux.safetensors")
    (adapter,) = model.get_additional_models_with_key("ddit")
    pointers = [weight.data_ptr() for weight in graph.model.model.parameters()]
    assert count_low_resolution_steps(graph.sample_with_trace(model)[1])
    assert pointers == [weight.data_ptr() for weight in graph.model.model.parameters()]
    assert adapter in comfy.model_management.loaded_models()
    assert adapter.loaded_size() == sum(weight.nbytes for weight in adapter.model.parameters())
    assert not apply_ddit_loader(model).get_additional_models()
    comfy.model_management.unload_all_models()
    assert adapter.loaded_size() == 0


def test_adapter_is_freed_with_its_model():
    graph = build_mini_flux_graph(64)
    model = apply_ddit_loader(graph.model, adapter="mini-flux.safetensors")
    adapter = weakref.ref(model.get_additional_models_with_key("ddit")[0].model)
    graph.sample_with_ksampler(model)
    del model
    gc.collect()
    assert adapter() is None


@pytest.mark.parametrize(
    ("graph", "name"),
    [(build_mini_flux_graph(512, cfg=3), "mini-flux"), (build_mini_wan_graph(cfg=2, frames=2), "mini-wan")],
    ids=["flux", "wan"],
)
def test_bundled_adapter_is_closer_to_baseline_than_built_in(graph, name):
    assert f"{name}.safetensors" in get_node_inputs("DDiTLoader")["adapter"][1]["options"]
    sigmas = torch.linspace(1, 0.95, 4)
    baseline, built_in, trained = (
        sample_advanced(graph, model, sigmas)[0]
        for model in (
            apply_ddit_loader(graph.model, "off"),
            apply_manual_schedule(graph.model, "1x2p"),
            apply_manual_schedule(graph.model, "1x2p", f"{name}.safetensors"),
        )
    )
    assert_similar(trained, baseline, 0.6 * compute_normalized_mse(built_in, baseline))


def test_adapter_in_subdirectory_of_extra_path_is_listed_and_loads(adapter_directory, tmp_path_factory):
    graph, extra = build_mini_flux_graph(64), tmp_path_factory.mktemp("extra")
    save_random_adapter(graph.model, extra / "custom" / "flux", name="A.SafeTensors")
    (extra / "custom" / "notes.txt").touch()
    (extra / "paths.yaml").write_text(f"other:\n  base_path: {extra}\n  ddit: custom\n")
    load_extra_path_config(str(extra / "paths.yaml"))
    (name,) = [
        name
        for name in get_node_inputs("DDiTLoader")["adapter"][1]["options"][1:]
        if not (ADAPTERS_DIRECTORY / name).exists()
    ]
    assert folder_paths.get_full_path("ddit", name) == str(extra / "custom" / "flux" / "A.SafeTensors")
    assert count_low_resolution_steps(graph.sample_with_trace(apply_ddit_loader(graph.model, adapter=name))[1])


def rewrite_adapter(path, transform=lambda tensors: tensors, **overrides):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    weights, metadata = (
        transform({name: tensor.clone() for name, tensor in load_file(path).items()}),
        metadata | overrides,
    )
    save_file(weights, path, metadata | {"checksum": compute_checksum(metadata, weights)})


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "not a safetensors": lambda path: path.write_bytes(b""),
    "web page": lambda path: path.write_text("\n<!DOCTYPE html><html><body>Sign in</body></html>"),
    "ordinary LoRA": lambda path: save_file({"lora_unet_img_in.lora_up.weight": torch.ones(1)}, path),
    "not a DDiT adapter": lambda path: save_file({"weight": torch.ones(1)}, path),
    "format version is 4": lambda path: rewrite_adapter(path, version="4"),
    "checksum does not match": lambda path: path.write_bytes(path.read_bytes()[:-2] + b"ab"),
    "metadata is damaged": lambda path: rewrite_adapter(path, rank="1000000000"),
    "do not match": lambda path: rewrite_adapter(path, lambda tensors: dict(list(tensors.items())[1:])),
    "not finite": lambda path: rewrite_adapter(
        path, lambda tensors: {name: tensor / 0 for name, tensor in tensors.items()}
    ),
    "trained for a Wan": lambda path: save_random_adapter(build_tiny_graph("Wan T2V").model, path.parent),
    "trained for a FLUX .* 96 inputs": lambda path: save_random_adapter(
        build_tiny_graph("FLUX.1 Fill").model, path.parent
    ),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_invalid_file_error_names_file_and_cause(cause, adapter_directory):
    model = build_tiny_graph("FLUX.1 dev").model
    CORRUPTIONS[cause](adapter_directory / save_random_adapter(model, adapter_directory))
    with pytest.raises(ValueError, match=f"random.safetensors: .*{cause}"):
        apply_ddit_loader(model, adapter="random.safetensors")


def test_unsupported_family_is_refused():
    with pytest.raises(ValueError, match=r"mini-flux\.safetensors: only FLUX and Wan"):
        apply_ddit_loader(build_tiny_graph("SD3").model, adapter="mini-flux.safetensors")


def test_metadata_describes_adapter():
    path = ADAPTERS_DIRECTORY / "mini-flux.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert (metadata["version"], metadata["form"], json.loads(metadata["sizes"])) == ("3", "matched", ["4p", "2p"])
    config = load_adapter(path, get_architecture(get_model_family(build_mini_flux_graph().model))).config
    assert config.rank == 32 and config.training["width"] == 512 and config.sigma_range[0] < config.min_sigmas[2]
    assert [config.adjust_min_sigmas({4: 1, 2: sigma})[2] for sigma in (0.5, 0.95)] == pytest.approx(
        [config.min_sigmas[2], 0.95]
    )


@pytest.mark.parametrize("name", ["mini-flux", "mini-wan"])
def test_bundled_adapter_has_latent_upscaler_and_no_learned_resampler(name):
    adapter = load_adapter_for_model(load_mini(name)[0], ADAPTERS_DIRECTORY / f"{name}.safetensors")
    assert adapter.latent_upscaler and not adapter.learned_resampler
    assert adapter.config.bias_sample and not adapter.has_different_base
