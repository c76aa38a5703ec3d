"""The training jobs that the node and the command start. Each takes `prompts` as text, with one per line."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import comfy.model_management
import torch
from tqdm import tqdm

from ..adapter.config import ADAPTER_SUFFIX
from ..adapter.file import load_adapter, save_adapter
from ..adapter.latent_upscaler import UPSCALER_WIDTH, LatentUpscaler
from ..adapter.model_fingerprint import get_lora_fingerprint, get_model_fingerprint
from ..sampling.text_encoder import validate_text_encoder
from ..utils.comfyui import override_attributes
from ..utils.errors import DDiTError, import_optional
from ..utils.files import check_disk_space
from ..utils.progress import ProgressCallback
from .checkpoint import CHECKPOINT_SUFFIX, UpscalerState, load_checkpoint
from .data import split_prompts
from .output_path import check_name_collision, check_path_unused, find_finished_run
from .process_group import ProcessGroup
from .result import TrainingResult, UpscalerErrors
from .settings import build_training_config
from .teacher import Teacher
from .trainer import Trainer
from .upscaler import PhaseCallback, train_latent_upscaler


@contextmanager
def _show_progress(on_progress: ProgressCallback | None = None, is_quiet: bool = False) -> Iterator[PhaseCallback]:
    """Yield a callback that raises on an interrupt, and passes the remaining time to the console and `on_progress`."""
    first_reports: dict[str, tuple[int, float]] = {}  # the work done and the time, by phase
    with tqdm(desc="DDiT training", disable=is_quiet, bar_format="{desc}") as status_line:

        def report_progress(phase: str, done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            start, start_time = first_reports.setdefault(phase, (done, time.monotonic()))
            remaining_seconds = (time.monotonic() - start_time) * (total - done) / max(1, done - start)
            text = f"{phase} {done} of {total}" + f", {tqdm.format_interval(remaining_seconds)} left" * (done > start)
            status_line.set_description_str(f"DDiT training: {text}", refresh=False)
            status_line.update()
            if on_progress:
                on_progress(done, total, text)

        yield report_progress


@torch.inference_mode(False)  # nodes run in inference mode
@torch.enable_grad()
def train_adapter(
    teacher: Teacher, prompts: str, output_directory: Path, on_progress: ProgressCallback | None = None,
    group: ProcessGroup | None = None, upscaler_source: Path | None = None,
) -> TrainingResult:  # fmt: skip
    """Train, resume or return the adapter for the settings of `teacher`.

    A matched adapter gets a latent upscaler: that of the adapter `upscaler_source`, or one trained on the VAE.
    """
    settings, family, group = teacher.settings, teacher.family, group or ProcessGroup()
    split, path = split_prompts(prompts, settings.seed), output_directory / f"{settings.name}{ADAPTER_SUFFIX}"
    fingerprints = {"model": get_model_fingerprint(family), "LoRAs": get_lora_fingerprint(family.model)}
    config = build_training_config(settings, [*split.training, *split.held_out], cfg=teacher.cfg, **fingerprints)
    upscaler_step_count = settings.lifter_steps if teacher.vae and settings.form == "matched" else 0
    if result := find_finished_run(path, config | {"lifter_steps": upscaler_step_count}, teacher.architecture):
        return result
    import_optional("matplotlib")  # the loss chart must not fail after the training
    check_name_collision(output_directory, settings.name)
    validate_text_encoder(family, teacher.clip, strict=True)
    state = load_checkpoint(path.with_suffix(CHECKPOINT_SUFFIX), config | {"processes": group.world_size})
    if not state.losses:
        teacher.check_text_only()
        if upscaler_source:
            state.upscaler |= _load_upscaler_state(upscaler_source, teacher)
    # Without in_training, recent versions of ComfyUI select kernels that have no backward.
    with (
        override_attributes(comfy.model_management, in_training=True),
        _show_progress(on_progress, group.rank > 0) as report,
    ):
        return Trainer(teacher, split, path, state, upscaler_step_count, group).run_training(report)


def _load_upscaler_state(source: Path, teacher: Teacher) -> UpscalerState:
    adapter = load_adapter(source, teacher.architecture)
    upscaler, config = adapter.latent_upscaler, adapter.config
    if upscaler is None or config.upscaler_width != UPSCALER_WIDTH or teacher.settings.form != "matched":
        raise DDiTError(f"Only the matched form can take a latent upscaler, and only if {source.name} has one.")
    report = {key: value for key, value in config.training.items() if key == "lifter_error"}
    return {"kept": upscaler.state_dict(), "report": report}


def add_latent_upscaler(
    teacher: Teacher, prompts: str, output_directory: Path, source: Path
) -> tuple[Path, UpscalerErrors]:
    """Save a copy of the adapter `source` with a new latent upscaler. Return its path and the held-out errors."""
    settings = teacher.settings
    path = check_path_unused(output_directory / f"{settings.name}{ADAPTER_SUFFIX}")
    adapter = load_adapter(source, teacher.architecture)
    if adapter.config.form != "matched":
        raise DDiTError("Only an adapter of the matched form can have a latent upscaler.")
    check_name_collision(output_directory, settings.name)
    validate_text_encoder(teacher.family, teacher.clip, strict=True)
    check_disk_space(path, 2 * source.stat().st_size)
    split = split_prompts(prompts, settings.seed)
    with _show_progress() as report:
        state, errors = train_latent_upscaler(teacher, split, {}, report, ProcessGroup())
    if not errors.is_acceptable:
        raise DDiTError(f"Nothing was saved. {errors}")
    adapter.latent_upscaler = LatentUpscaler(teacher.architecture.latent_channels)
    adapter.latent_upscaler.load_state_dict(state["kept"])
    metadata = adapter.config.training | {"lifter_steps": settings.lifter_steps} | state["report"]
    adapter.config = replace(adapter.config, upscaler_width=UPSCALER_WIDTH, training=metadata)
    save_adapter(adapter, check_path_unused(path))
    return path, errors
