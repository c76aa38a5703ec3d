"""ComfyUI's samplers, with the run's trace as a further output."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import comfy.samplers
import nodes as comfyui_nodes
from comfy_api.latest import io

from ..ddit_core.planning.config import PRESETS
from ..ddit_core.sampling.trace import Trace
from ..ddit_core.sampling.wrapper import apply_ddit, collect_traces, has_ddit
from ..ddit_core.ui.node_status import report_run
from .common import CATEGORY, TraceType

PRESET_HINT = "Choose the preset in DDiT Loader."


def _create_trace_output() -> io.Output:
    return TraceType.Output(display_name="trace", tooltip="What each step did, for Patch Schedule Viewer.")


def _create_without_loader_input() -> io.Input:
    return io.Combo.Input(
        "without_loader", ["balanced", "stock"], optional=True,
        tooltip="What runs if the model has passed no DDiT Loader. While a DDiT Loader is bypassed, it is stock.",
    )  # fmt: skip


def _ensure_ddit(model: Any, without_loader: str) -> Any:
    """Return `model` if it has passed a DDiT Loader, or else a clone with the setting `without_loader`."""
    if has_ddit(model):
        return model
    note = "No DDiT Loader is active, so this node chose balanced. For stock, set without_loader to stock."
    config, note = (None, "No DDiT Loader is active.") if without_loader == "stock" else (PRESETS["balanced"], note)
    return apply_ddit(model, config, reporter=report_run, config_note=note)


def _sample_with_trace(sample: Callable[[], Sequence[Any]]) -> io.NodeOutput:
    with collect_traces() as traces:
        latents = sample()
    trace = traces[-1] if traces else Trace("sampler", notes=["there were no steps for DDiT to take"])
    return io.NodeOutput(*latents, trace)


class DDiTSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTSampler",
            display_name="DDiT Sampler",
            category=CATEGORY,
            description=f"KSampler with a trace of its run. {PRESET_HINT}",
            inputs=[
                io.Model.Input("model", tooltip=f"The model to sample with. {PRESET_HINT}"),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True,
                    tooltip="Fixes the noise. The same seed and settings give the same image.",
                ),
                io.Int.Input(
                    "steps", default=20, min=1, max=10000,
                    tooltip="Steps beyond the preset's budget are skipped, so more of them cost almost nothing.",
                ),
                io.Float.Input(
                    "cfg", default=8.0, min=0, max=100, step=0.1, round=0.01,
                    tooltip="How strongly to follow the prompt. 1 skips the negative prompt and is twice as fast.",
                ),
                io.Combo.Input(
                    "sampler_name", comfy.samplers.KSampler.SAMPLERS,
                    tooltip="Samplers that add no fresh noise, such as euler, are sped up most.",
                ),
                io.Combo.Input("scheduler", comfy.samplers.KSampler.SCHEDULERS, tooltip="How the steps are spaced."),
                io.Conditioning.Input("positive", tooltip="What the image should show."),
                io.Conditioning.Input("negative", tooltip="What it should not show."),
                io.Latent.Input("latent_image", tooltip="An empty latent, or the image to rework."),
                io.Float.Input(
                    "denoise", default=1.0, min=0, max=1, step=0.01,
                    tooltip="How much of the image to redo. Lower gets a smaller share of the budget.",
                ),
                _create_without_loader_input(),
            ],
            outputs=[io.Latent.Output(tooltip="The result."), _create_trace_output()],
        )  # fmt: skip

    @classmethod
    def execute(cls, model: Any, without_loader: str = "balanced", **inputs: Any) -> io.NodeOutput:
        return _sample_with_trace(
            lambda: comfyui_nodes.KSampler().sample(_ensure_ddit(model, without_loader), **inputs)
        )


class DDiTSamplerAdvanced(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTSamplerAdvanced",
            display_name="DDiT Sampler Advanced",
            category=CATEGORY,
            description=f"SamplerCustomAdvanced with a trace of its run. {PRESET_HINT}",
            inputs=[
                io.Noise.Input("noise", tooltip="The starting noise."),
                io.Guider.Input("guider", tooltip=f"Holds the model and the prompts. {PRESET_HINT}"),
                io.Sampler.Input(
                    "sampler", tooltip="Samplers that add no fresh noise, such as euler, are sped up most."
                ),
                io.Sigmas.Input(
                    "sigmas", tooltip="The noise levels. A part of a schedule gets its share of the budget."
                ),
                io.Latent.Input("latent_image", tooltip="An empty latent, or the image to rework."),
                _create_without_loader_input(),
            ],
            outputs=[
                io.Latent.Output(display_name="output", tooltip="The result."),
                io.Latent.Output(display_name="denoised_output", tooltip="The last estimate of the denoised image."),
                _create_trace_output(),
            ],
        )

    @classmethod
    def execute(cls, guider: Any, without_loader: str = "balanced", **inputs: Any) -> io.NodeOutput:
        guider = copy.copy(guider)  # other nodes may share it
        guider.model_patcher = _ensure_ddit(guider.model_patcher, without_loader)
        node = comfyui_nodes.NODE_CLASS_MAPPINGS["SamplerCustomAdvanced"]
        return _sample_with_trace(lambda: node.execute(guider=guider, **inputs).args)
