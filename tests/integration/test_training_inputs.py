"""The trainer's patch scales, inputs, teacher and memory, and the check of an adapter's base checkpoint."""

import comfy.model_management
import comfy.text_encoders.flux
import comfy.text_encoders.wan
import pytest
import torch
from comfy.model_management import InterruptProcessingException
from comfy.patcher_extension import CallbacksMP, WrappersMP
from safetensors.torch import load_file

from ddit_core.demo import ADAPTERS_DIRECTORY
from ddit_core.demo.families import MINI_FAMILIES
from ddit_core.demo.models import MiniClip, load_model
from ddit_core.demo.prompts import generate_training_prompts
from ddit_core.models.base import FAMILY_ATTACHMENT, get_model_family
from ddit_core.training.data import TrajectoryRequest
from ddit_core.training.jobs import train_adapter
from ddit_core.training.settings import TrainingSettings
from ddit_core.training.teacher import Teacher

from . import quantized
from .base_models import BASE_MODEL_LOADERS
from .graphs import (
    apply_ddit_loader,
    build_mini_flux_graph,
    build_mini_wan_graph,
    execute_node,
    load_mini,
    relax_resolution_limits,
)
from .minimal_model import MINIMAL_SETTINGS, MinimalClip, build_minimal_inputs, create_minimal_model
from .test_training import QUICK_SETTINGS, raise_interrupt, run_trainer
from .test_training_resume import create_model_with_loras
from .tiny_models import build_tiny_graph

BUNDLED_ADAPTER = "mini-flux.safetensors"


@pytest.mark.parametrize(
    ("patch_model", "sizes"), [(lambda model: model, {"2p"}), (relax_resolution_limits, {"2p", "4p"})]
)
def test_auto_trains_4p_only_if_preset_uses_it(patch_model, sizes, adapter_directory):
    model = patch_model(create_minimal_model())
    execute_node("DDiTTrainer", **build_minimal_inputs(model), **MINIMAL_SETTINGS | {"width": 256, "height": 256})
    _, trace = build_tiny_graph("FLUX.1 dev").sample_with_trace(
        apply_ddit_loader(model, "fast"), steps=50, latent=torch.zeros(1, 16, 32, 32)
    )
    trained = {name[:2] for name in load_file(adapter_directory / "old.safetensors")}
    assert trained == sizes == {"2p", *trace.counts} - {"p", "forecast"}


def test_memory_reserve_excludes_allocated_optimizer_state(adapter_directory, monkeypatch):
    reserves, load_models = [], comfy.model_management.load_models_gpu

    def record_reserve(models, **options):
        reserves.extend([options["memory_required"]] if len(options) == 1 else [])
        load_models(models, **options)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", record_reserve)
    execute_node("DDiTTrainer", **build_minimal_inputs(), **MINIMAL_SETTINGS | {"steps": 12, "reuse": 1})
    weight_bytes = 4 * sum(weight.numel() for weight in load_file(adapter_directory / "old.safetensors").values())
    assert reserves[0] - max(reserves[-3:]) >= 0.9 * 2 * weight_bytes  # AdamW's two moments


def test_guidance_reaches_every_evaluation(adapter_directory):
    model, guidance_values = create_minimal_model(), set()
    with model.model.diffusion_model.register_forward_pre_hook(
        lambda _, args, kwargs: guidance_values.update(kwargs["guidance"].tolist()), with_kwargs=True
    ):
        execute_node("DDiTTrainer", **build_minimal_inputs(model), guidance=2.25, **MINIMAL_SETTINGS)
    assert guidance_values == {2.25}


@pytest.mark.parametrize(
    ("name", "kind"), [("FLUX.1 Fill", "FluxInpaint"), ("Wan I2V", "WAN21_I2V"), ("Wan VACE", "WAN21_Vace")]
)
def test_image_conditioned_model_is_refused_by_name(name, kind, adapter_directory):
    with pytest.raises(RuntimeError, match=f"{kind} needs an input image"):
        run_trainer(build_tiny_graph(name).model, MinimalClip(4))


def create_clip_with_tokenizer(kind):
    clip = MiniClip(4096)
    clip.tokenizer = object.__new__(kind)
    return clip


def test_wrong_text_encoder_is_refused(adapter_directory):
    flux, wan = comfy.text_encoders.flux.FluxTokenizer, comfy.text_encoders.wan.WanT5Tokenizer
    with pytest.raises(RuntimeError, match=r"clip input holds another model's text encoder\. FLUX needs clip_l"):
        run_trainer(clip=load_mini("mini-wan")[1])
    with pytest.raises(RuntimeError, match="Wan needs umt5"):
        run_trainer(build_mini_wan_graph(64).model, create_clip_with_tokenizer(flux))
    assert run_trainer(build_mini_wan_graph(64).model, create_clip_with_tokenizer(wan), steps=1, frames=1, cfg=1)


def train_with_upscaler(directory, name, on_progress=None):
    settings = TrainingSettings(**QUICK_SETTINGS | {"name": name, "floor_2p": 0})
    teacher = Teacher(build_mini_flux_graph(64).model, load_mini("mini-flux")[1], settings)
    source = ADAPTERS_DIRECTORY / BUNDLED_ADAPTER
    return train_adapter(teacher, generate_training_prompts(), directory, on_progress, upscaler_source=source)


def test_latent_upscaler_does_not_change_other_layers_and_survives_resume(adapter_directory):
    with pytest.raises(InterruptProcessingException):
        train_with_upscaler(adapter_directory, "upscaler", on_progress=lambda done, *_: done == 2 and raise_interrupt())
    run_trainer(name="upscaler", floor_2p=0)
    run_trainer(name="plain", floor_2p=0)
    upscaler = {
        name: weight
        for name, weight in load_file(ADAPTERS_DIRECTORY / BUNDLED_ADAPTER).items()
        if name.startswith("lifter.")
    }
    expected, actual = (
        load_file(adapter_directory / "plain.safetensors") | upscaler,
        load_file(adapter_directory / "upscaler.safetensors"),
    )
    assert actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in expected)


def sample_teacher(model):
    """Return the teacher's denoised predictions along one short trajectory."""
    teacher = Teacher(model, MinimalClip(4), TrainingSettings(**MINIMAL_SETTINGS))
    teacher.encode_prompts(["", "a"])
    return torch.cat(
        [
            target.denoised
            for (target,) in teacher.sample_trajectory(TrajectoryRequest("a", 128, 128, [1, 0.9, 0.5, 0], 1, 0))
        ]
    )


def sample_with_ksampler(model):
    return build_tiny_graph("FLUX.1 dev").sample_with_ksampler(model, steps=2)


def test_teacher_does_not_run_block_sparse_attention(monkeypatch):
    module = pytest.importorskip("comfy_extras.nodes_sparse_attention")
    selection, calls = {"selection": "sol-attn", "tau": 1.3}, []
    model = module.BlockSparseAttention.execute(create_minimal_model(), selection, 0.0, 1.0, min_tokens=0).args[0]
    # The override calls this before each attention call. The sparse kernel itself needs CUDA.
    monkeypatch.setattr(module.SparseAttnPatch, "dense_reason", lambda *args: calls.append(args) or "test")
    sample_teacher(model)
    assert not calls
    sample_with_ksampler(model)
    assert calls


def return_zero_attention(attention, *args, **kwargs):
    return 0 * attention(*args, **kwargs)


def install_override(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = return_zero_attention


APPROXIMATIONS = {
    "option": install_override,
    "wrapper": lambda model: model.add_wrapper(WrappersMP.DIFFUSION_MODEL, lambda _, x, *args, **kwargs: x),
    "callback": lambda model: model.add_callback(CallbacksMP.ON_PRE_RUN, install_override),
    "object patch": lambda model: model.add_object_patch(
        "diffusion_model.single_blocks.0.forward", lambda x, **kwargs: x
    ),
}


@pytest.mark.parametrize("kind", APPROXIMATIONS)
def test_teacher_ignores_approximation(kind):
    model = create_minimal_model()
    expected, baseline = sample_teacher(model), sample_with_ksampler(model)
    APPROXIMATIONS[kind](patched := model.clone())
    sample_with_ksampler(patched)  # this applies the patch to the module that all clones share
    assert torch.equal(sample_teacher(patched), expected)
    assert not torch.equal(sample_with_ksampler(patched), baseline)


def test_teacher_keeps_lora_and_time_shift():
    assert not torch.equal(sample_teacher(create_model_with_loras((1, 0.5))), sample_teacher(create_minimal_model()))
    shifted = execute_node("ModelSamplingSD3", model=create_minimal_model(), shift=7)[0]
    teacher = Teacher(shifted, MinimalClip(4), TrainingSettings(**MINIMAL_SETTINGS))
    assert get_model_family(teacher.model).time_shift == pytest.approx(7)


def sample_and_get_notes(model):
    model.set_attachments(FAMILY_ATTACHMENT, MINI_FAMILIES["mini-flux"])
    graph = build_mini_flux_graph(64, steps=12)
    _, trace = graph.sample_with_trace(apply_ddit_loader(relax_resolution_limits(model), "draft", BUNDLED_ADAPTER))
    assert trace.counts["2p"]
    return trace.notes


@torch.inference_mode()
def test_adapter_of_other_checkpoint_runs_with_note():
    assert sample_and_get_notes(load_model("mini-edit")) == [
        "the adapter was trained for another checkpoint, and may not suit this one"
    ]


@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8 scaled", "GGUF", "a LoRA on the biases"])
@torch.inference_mode()
def test_precision_and_loras_do_not_count_as_other_checkpoint(name, tmp_path, monkeypatch):
    def load_with_bias_lora(*_):
        model = load_model("mini-flux")
        biases = {key: bias for key, bias in model.model.state_dict().items() if key.endswith(".bias")}
        model.add_patches({key: ("diff", (torch.full_like(bias, 0.01),)) for key, bias in biases.items()})
        comfy.model_management.load_models_gpu([model], force_full_load=True)
        return model

    assert not sample_and_get_notes(
        (BASE_MODEL_LOADERS | quantized.FORMAT_LOADERS).get(name, load_with_bias_lora)(tmp_path, monkeypatch)
    )
