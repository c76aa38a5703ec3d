"""Calls nodes as ComfyUI's executor does, and compares their results."""

import importlib
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import nodes
import torch
from comfy.patcher_extension import WrappersMP

from ddit_core.demo.prompts import generate_evaluation_prompts
from ddit_core.models.base import DEFAULT_VAE_COST, FAMILY_ATTACHMENT
from ddit_core.planning.profile import PowerSpectrum

PROMPT = "two striped red rings on wavy navy"
SCHEDULE_INPUTS = {
    "mode": "guarded", "budget": 11, "threshold": 0, "quantile": 0.4, "order": 3, "floor_2p": 0, "floor_4p": 0,
    "manual": "",
}  # fmt: skip
# The NMSE is a latent's mean squared error over the baseline's variance. Between two seeds it is about 1.
# Assert them through quality.assert_similar, which also checks that the limit rejects degraded images.
STRICT_NMSE_LIMIT, LOOSE_NMSE_LIMIT = 0.1, 0.3
CHANGE_REASON = "a prompt or an effect starts or ends"
FORECAST_ONLY_COUNTS = {"p": 11, "forecast": 13}  # balanced's counts at 24 steps, without large patches


@torch.inference_mode()
def execute_node(node, /, **inputs):
    node_class = nodes.NODE_CLASS_MAPPINGS[node]
    if hasattr(node_class, "define_schema"):
        return node_class.execute(**inputs).args
    return getattr(node_class(), node_class.FUNCTION)(**inputs)


def get_node_inputs(node):
    input_types = nodes.NODE_CLASS_MAPPINGS[node].INPUT_TYPES()
    return input_types["required"] | input_types.get("optional", {})


def import_pack_module(name):
    """Return the nodes' copy of ddit_core.`name`. Its classes are distinct from those that the tests import."""
    pack_name = nodes.NODE_CLASS_MAPPINGS["DDiTLoader"].__module__.partition(".")[0]
    return importlib.import_module(f"{pack_name}.ddit_core.{name}")


def apply_ddit_loader(model, preset="balanced", adapter="built-in", vae=None, **schedule):
    """Return `model` from DDiT Loader. Any `schedule` inputs go through a DDiT Schedule node."""
    extra = {"schedule": execute_node("DDiTSchedule", **SCHEDULE_INPUTS | schedule)[0]} if schedule else {}
    return execute_node("DDiTLoader", model=model, adapter=adapter, preset=preset, vae=vae, **extra)[0]


def apply_manual_schedule(model, text, adapter="built-in"):
    return apply_ddit_loader(model, adapter=adapter, mode="manual", manual=text, budget=0)


def override_family(model, **attributes):
    """Return a clone of `model` whose family is a subclass with `attributes`."""
    family, model = import_pack_module("models.base").get_model_family(model), model.clone()
    inherited = {"profile": family.profile, "adapter_targets": family.adapter_targets}  # a derived model changes them
    model.set_attachments(FAMILY_ATTACHMENT, type(type(family).__name__, (type(family),), inherited | attributes))
    return model


def set_vae_cost(model, cost=DEFAULT_VAE_COST):
    return override_family(model, estimate_vae_cost=lambda *_: cost)


def relax_resolution_limits(model):
    """Return a clone of `model` whose tiny latents may run at low resolution, so that a test is fast."""
    if not model.get_attachment(FAMILY_ATTACHMENT):  # a tiny random model, whose weight count would rule out any VAE
        model = set_vae_cost(model)
    limits = {"min_side": 32, "min_video_side": 0, "spectrum": PowerSpectrum(0.3, 0.5)}
    return override_family(model, profile=replace(model.get_attachment(FAMILY_ATTACHMENT)(model).profile, **limits))


def generate_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute_normalized_mse(latent, baseline):
    return float((latent - baseline).square().mean() / baseline.var())


def compute_gradient_rms(x):
    """Return the root mean square of the finite differences along the last two dimensions of `x`."""
    return float((x.diff(dim=-1).square().mean() + x.diff(dim=-2).square().mean()).sqrt())


def set_cond_values(conditioning, **values):
    return [[text, options | values] for text, options in conditioning]


@dataclass(frozen=True)
class Graph:
    """A model with the rest of a sampler's inputs."""

    model: Any
    positive: Any
    negative: Any
    shape: tuple
    steps: int = 24
    cfg: float = 1.0

    def build_inputs(self, latent=None, mask=None, **overrides):
        latent_image = {"samples": torch.zeros(self.shape) if latent is None else latent}
        latent_image |= {} if mask is None else {"noise_mask": mask}
        return {
            "seed": 1, "steps": self.steps, "cfg": self.cfg, "sampler_name": "euler", "scheduler": "simple",
            "positive": self.positive, "negative": self.negative, "latent_image": latent_image, "denoise": 1.0,
        } | overrides  # fmt: skip

    def sample_with_ksampler(self, model=None, **overrides):
        return execute_node("KSampler", model=model or self.model, **self.build_inputs(**overrides))[0]["samples"]

    def sample_with_trace(self, model=None, **overrides):
        latent, trace = execute_node("DDiTSampler", model=model or self.model, **self.build_inputs(**overrides))
        assert latent["samples"].isfinite().all()
        return latent["samples"], trace


@cache
def load_mini(name):
    return execute_node("DDiTDemoLoader", name=name)


def encode_prompt(text, name="mini-flux"):
    return execute_node("CLIPTextEncode", clip=load_mini(name)[1], text=text)[0]


def build_mini_flux_graph(side=256, **overrides):
    """Return a graph of `side` px. Below 256 px the image is poor, but the run is fast and uses low resolution."""
    model = load_mini("mini-flux")[0]
    return Graph(
        model if side >= 256 else relax_resolution_limits(model),
        encode_prompt(PROMPT),
        encode_prompt(""),
        (1, 16, side // 8, side // 8),
        **overrides,
    )


def build_batched_graph(side, count, **overrides):
    """Return a mini-FLUX graph with `count` different prompts, and with the model's default resolution limits."""
    conds = [encode_prompt(prompt)[0] for prompt in generate_evaluation_prompts().splitlines()[100 : 100 + count]]
    pooled = torch.cat([options["pooled_output"] for _, options in conds])
    positive = [[torch.cat([text for text, _ in conds]), {"pooled_output": pooled}]]
    return Graph(load_mini("mini-flux")[0], positive, encode_prompt(""), (count, 16, side // 8, side // 8), **overrides)


def build_mini_wan_graph(side=256, frames=5, **overrides):
    model, shape = load_mini("mini-wan")[0], (1, 16, frames, side // 8, side // 8)
    return Graph(
        model if side >= 256 else relax_resolution_limits(model),
        encode_prompt(PROMPT, "mini-wan"),
        encode_prompt("", "mini-wan"),
        shape,
        **overrides,
    )


def get_planned_counts(trace):
    """Return `trace.counts` with the evaluations that the error controller removed."""
    return trace.counts + Counter(p=trace.saved_count) - Counter(forecast=trace.saved_count)


def count_low_resolution_steps(trace):
    return trace.counts["4p"] + trace.counts["2p"]


@contextmanager
def capture_inputs(module):
    """Yield a list that receives the first argument of each call of `module`."""
    calls = []
    handle = module.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append((*args, *kwargs.values())[0]), with_kwargs=True
    )
    try:
        yield calls
    finally:
        handle.remove()


def record_model_calls(model):
    """Return a clone of `model`, and a list that receives its diffusion model's inputs: "x", "t" and the keywords."""
    model, calls = model.clone(), []

    def record_call(executor, x, sigma, *args, **kwargs):
        network = executor.class_obj.diffusion_model
        with network.register_forward_pre_hook(
            lambda _, a, k: calls.append({"x": a[0], "t": a[1], **k}), with_kwargs=True
        ):
            return executor(x, sigma, *args, **kwargs)

    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "record", record_call)
    return model, calls


def stub_diffusion_model(model):
    """Return a clone of `model` whose diffusion model is sin(x), and a list that receives the shape of each x."""
    model, shapes = model.clone(), []
    model.add_wrapper_with_key("diffusion_model", "stub", lambda _, x, *a, **k: shapes.append(x.shape) or x.sin())
    return model, shapes


def sample_advanced(graph, model, sigmas, latent=None, sampler=None, guider=None):
    return sample_advanced_with_denoised(graph, model, sigmas, latent, sampler, guider)[::2]


def sample_advanced_with_denoised(graph, model, sigmas, latent=None, sampler=None, guider=None):
    """Return the output, the denoised output and the trace of DDiT Sampler (Advanced)."""
    output, denoised, trace = execute_node(
        "DDiTSamplerAdvanced",
        noise=execute_node("RandomNoise", noise_seed=1)[0] if latent is None else execute_node("DisableNoise")[0],
        guider=guider
        or execute_node("CFGGuider", model=model, positive=graph.positive, negative=graph.negative, cfg=graph.cfg)[0],
        sampler=sampler or execute_node("KSamplerSelect", sampler_name="euler")[0],
        sigmas=sigmas,
        latent_image={"samples": torch.zeros(graph.shape) if latent is None else latent},
    )
    return output["samples"], denoised["samples"], trace


def get_simple_sigmas(model, steps):
    return execute_node("BasicScheduler", model=model, scheduler="simple", steps=steps, denoise=1)[0]
