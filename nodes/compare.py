"""Compares set-ups with the baseline, and tunes a schedule, on the user's own model."""

import logging
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from comfy_api.latest import io, ui

from ..ddit_core.adapter.directory import get_adapter_path, list_adapter_names
from ..ddit_core.benchmark.comparison import run_comparison
from ..ddit_core.benchmark.runner import CHOICES, Contender, Runner
from ..ddit_core.benchmark.settings import CompareSettings
from ..ddit_core.benchmark.setup_line import normalize_name
from ..ddit_core.benchmark.tuner import Tuner, build_config
from ..ddit_core.demo.dataset import get_dataset
from ..ddit_core.ui.graph_signature import compute_signature
from ..ddit_core.ui.routes import get_results_directory
from ..ddit_core.utils.errors import DDiTError
from ..ddit_core.utils.files import get_file_fingerprint, resolve_safe_path
from ..ddit_core.utils.prompts import is_blank, load_prompt_text
from .common import (
    CATEGORY,
    ScheduleType,
    create_prompts_input,
    create_setting_input,
    get_input_directory,
    get_node_id,
    get_prompts_fingerprint,
    to_image_tensor,
    track_job,
)

ContendersType = io.Custom("DDIT_CONTENDERS")


def _get_cache_key(node: type[io.ComfyNode], *input_names: str) -> str:
    """Return a hash of the subgraph that feeds the `input_names` of `node`, or "" outside a graph."""
    return compute_signature(node.hidden.prompt, node_id, input_names) if (node_id := get_node_id(node)) else ""


def _get_adapters_fingerprint(text: str | None) -> list[str]:
    """Return fingerprints of the adapters that `text` names. A linked input is None, and may name any."""
    names = [name for name in list_adapter_names() if text is None or normalize_name(name) in normalize_name(text)]
    return [get_file_fingerprint(path) for name in names if (path := get_adapter_path(name))]


def _get_reference_directory(name: str) -> Path | None:
    return None if is_blank(name) else resolve_safe_path(get_input_directory(), name, "reference folder")


def _get_references_fingerprint(name: str | None) -> list[str]:
    if name is None:
        return sorted(map(get_file_fingerprint, get_input_directory().rglob("*")))
    with suppress(DDiTError, OSError):  # the node reports the error when it runs
        if directory := _get_reference_directory(name):
            return sorted(map(get_file_fingerprint, directory.iterdir()))
    return []


def _create_model_inputs() -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip="The stock model, with your LoRAs. A DDiT Loader before it is ignored."),
        io.Clip.Input("clip", tooltip="Its text encoder."),
        io.Vae.Input("vae", tooltip="Its VAE. DDiT uses it too, as if it were connected to the loader."),
        create_prompts_input(),
    ]


def _create_setting_inputs() -> list[io.Input]:
    return [create_setting_input(setting, CHOICES.get(setting.name)) for setting in fields(CompareSettings)]


def _create_runner(
    node: type[io.ComfyNode], model: Any, clip: Any, vae: Any, prompts: str, references: str = "", **settings: Any
) -> Runner:
    prompts, directory = load_prompt_text(prompts, get_input_directory()), _get_reference_directory(references)
    cache_key = _get_cache_key(node, "model", "clip", "vae")
    return Runner(model, clip, vae, get_dataset(clip), prompts, CompareSettings(**settings), cache_key, directory)


class DDiTContender(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTContender",
            display_name="DDiT Contender",
            category=CATEGORY,
            description="Enters a patched model, or a sampler, into DDiT Compare. Chain as many as you like.",
            inputs=[
                io.Model.Input("model", tooltip="The model after any accelerator, or the stock one."),
                io.String.Input("name", default="my set-up", tooltip="Its name in the results."),
                io.Int.Input("steps", default=0, min=0, max=1000, tooltip="0 takes stock's. Fewer is faster."),
                io.Sampler.Input("sampler", optional=True, tooltip="In place of stock's sampler."),
                ContendersType.Input("contenders", optional=True, tooltip="From another DDiT Contender."),
            ],
            outputs=[ContendersType.Output(display_name="contenders", tooltip="For DDiT Compare, or the next one.")],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
        )

    @classmethod
    def execute(
        cls, model: Any, name: str, steps: int, sampler: Any = None, contenders: tuple[Contender, ...] = ()
    ) -> io.NodeOutput:
        name, overrides = " ".join(name.split()) or "unnamed", {"steps": steps} if steps else {}
        contender = Contender(name, _get_cache_key(cls, "model", "sampler") or name, model, sampler, overrides)
        return io.NodeOutput((*contenders, contender))


class DDiTCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTCompare",
            display_name="DDiT Compare",
            category=CATEGORY,
            description="Samples the same prompts and seeds with stock and with each set-up, and measures speed and "
            "quality. Its buttons then open a report and a blind test. After a cancel, queue it again to resume.",
            inputs=[
                *_create_model_inputs(),
                io.String.Input(
                    "setups", multiline=True, default="balanced\nfast\nsteps=10", dynamic_prompts=False,
                    tooltip="One per line: a preset, 'steps=10', or a node with its values, such as "
                    "'EasyCache reuse_threshold=0.5'.",
                ),
                *_create_setting_inputs(),
                ContendersType.Input("contenders", optional=True, tooltip="Further models and samplers to compare."),
                io.String.Input(
                    "references", default="", optional=True,
                    tooltip="A folder in ComfyUI's input folder, with 16 or more images of the kind that you want. "
                    "It adds the distance to them. The mini models use their ground truth.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="sheet", tooltip="The first images of every set-up, side by side."),
                io.Image.Output(display_name="plot", tooltip="Speed against quality."),
                io.String.Output(display_name="report", tooltip="Every metric and the advice, in Markdown."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
            is_output_node=True,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, prompts: str = "", setups: str = "", references: str = "", **_: object) -> str:
        fingerprints = _get_adapters_fingerprint(setups), _get_references_fingerprint(references)
        return repr((get_prompts_fingerprint(prompts), *fingerprints))

    @classmethod
    def execute(cls, setups: str, contenders: tuple[Contender, ...] = (), **inputs: Any) -> io.NodeOutput:
        with track_job() as (status, progress):
            runner = _create_runner(cls, **inputs)
            results = run_comparison(runner, setups.splitlines(), get_results_directory(), progress, contenders)
            name, advice = results.directory.name, results.advice
            pages = [f"{name}/{page}" for page in results.pages]
            status.update_fields(headline=advice.recommendation, lines=advice.summaries, pages=pages)
        assert results.sheet
        files = [ui.SavedResult(f"{chart}.png", f"ddit/{name}", io.FolderType.output) for chart in ("sheet", "plot")]
        images = to_image_tensor(results.sheet), to_image_tensor(results.plot)
        return io.NodeOutput(*images, results.to_markdown(), ui=ui.SavedImages(files))


class DDiTTuner(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTTuner",
            display_name="DDiT Tuner",
            category=CATEGORY,
            description="Searches for the schedule that keeps your model closest to stock at a given speed-up.",
            inputs=[
                *_create_model_inputs(),
                io.Combo.Input("adapter", list_adapter_names(), tooltip="The one that you use in DDiT Loader."),
                io.Float.Input(
                    "speedup", default=5.0, min=1.1, max=50, step=0.1,
                    tooltip="The target, against stock's steps. Higher is faster and further from stock.",
                ),
                io.Float.Input(
                    "minutes", default=10.0, min=0.05, max=1440, step=0.5, round=0.01,
                    tooltip="The time limit. Stock's and the default schedule's images are made even past it.",
                ),
                *_create_setting_inputs(),
            ],
            outputs=[
                ScheduleType.Output(display_name="schedule", tooltip="For DDiT Loader."),
                io.String.Output(display_name="report", tooltip="Its measured quality, and its values to keep."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.prompt],
            is_output_node=True,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, prompts: str = "", adapter: str = "", **_: object) -> str:
        return repr((get_prompts_fingerprint(prompts), _get_adapters_fingerprint(adapter)))

    @classmethod
    def execute(cls, adapter: str, speedup: float, minutes: float, **inputs: Any) -> io.NodeOutput:
        with track_job() as (status, progress):
            tuner = Tuner(_create_runner(cls, **inputs), get_adapter_path(adapter), get_results_directory())
            result = tuner.tune_schedule(speedup, minutes * 60, progress)
            status.update_fields(headline=result.headline, lines=result.lines, schedule=result.inputs)
        logging.info("DDiT Tuner: %s", result.summary)
        return io.NodeOutput(build_config(result.inputs), result.summary)
