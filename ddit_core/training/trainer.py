"""One training run: the latent upscaler, then the other layers, with checkpoints, and finally the adapter's file."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from comfy.model_management import InterruptProcessingException

from ..adapter.file import save_adapter
from ..adapter.latent_upscaler import UPSCALER_WIDTH
from ..adapter.layers import Adapter
from ..utils.errors import DDiTError
from ..utils.files import check_disk_space
from .adapter_config import build_adapter_config, initialize_adapter, select_patch_scales
from .checkpoint import CHECKPOINT_SUFFIX, Checkpoint, save_checkpoint
from .data import PromptSplit
from .loop import TrainingLoop
from .optimizer import OPTIMIZER_STATE_COPIES
from .output_path import check_path_unused
from .process_group import ProcessGroup
from .result import TrainingResult, build_loss_metadata
from .teacher import Teacher
from .upscaler import PhaseCallback, train_latent_upscaler

RESAMPLER_MIN_SIGMA = 0.45  # the lowest sigma at which release 0.3.0 trained a learned resampler
OUT_OF_MEMORY_MESSAGE = (
    "Training ran out of memory. Switch gradient_checkpointing on, use an fp8 model or adamw, or lower batch_size, "
    "frames, the size or cache_mb."
)


@dataclass(frozen=True)
class Trainer:
    """Continues from `state`, and saves the adapter at `path`. Only the process of rank 0 writes files."""

    teacher: Teacher
    prompts: PromptSplit
    path: Path
    state: Checkpoint
    upscaler_step_count: int  # 0 if the run trains no latent upscaler
    group: ProcessGroup

    @property
    def checkpoint_path(self) -> Path:
        return self.path.with_suffix(CHECKPOINT_SUFFIX)

    def run_training(self, on_progress: PhaseCallback) -> TrainingResult:
        try:
            return self._export_checkpoint() if self.state.has_trained_module("lens") else self._run_phases(on_progress)
        except InterruptProcessingException:
            if self.state.losses or self.state.upscaler:
                self._save_checkpoint()
            raise
        except (DDiTError, torch.cuda.OutOfMemoryError, MemoryError) as error:
            cause = str(error) if isinstance(error, DDiTError) else OUT_OF_MEMORY_MESSAGE
            raise DDiTError(
                cause + f" {self.checkpoint_path.name} is kept." * self.checkpoint_path.is_file()
            ) from error

    def _run_phases(self, on_progress: PhaseCallback) -> TrainingResult:
        teacher, settings, state, first_step = self.teacher, self.teacher.settings, self.state, len(self.state.losses)
        patch_scales = state.patch_scales or select_patch_scales(teacher)
        self._check_preconditions(patch_scales)
        if "kept" not in state.upscaler and self.upscaler_step_count not in (0, state.upscaler.get("tried")):
            state.upscaler, _ = train_latent_upscaler(teacher, self.prompts, state.upscaler, on_progress, self.group)
            self._save_checkpoint()
        adapter = self._restore_adapter(patch_scales)
        loop, start_time = TrainingLoop(teacher, adapter, self.prompts, state, self.group), time.perf_counter()
        for step in range(first_step + 1, settings.steps + 1):
            loop.run_step()
            if step % settings.checkpoint_every == 0 or step == settings.steps:
                self._save_checkpoint()
            on_progress("Step", step, settings.steps)
        samples_per_second = loop.sample_count / (time.perf_counter() - start_time)
        self._save_adapter(adapter, **build_loss_metadata(state.losses, loop.compute_held_out_error))
        if self.group.rank == 0:
            self.checkpoint_path.unlink()
        return TrainingResult(self.path, adapter.config, first_step, samples_per_second)

    def _check_preconditions(self, patch_scales: list[int]) -> None:
        """Raise DDiTError if the processes are at different steps, or if the checkpoints would not fit on the disk."""
        first_step = len(self.state.losses)
        self.group.average_tensors([mean_step := torch.tensor(float(first_step), device=self.teacher.device)])
        if not math.isclose(mean_step, first_step, rel_tol=1e-6):
            raise DDiTError(f"The processes see different copies of {self.checkpoint_path.name}. Give each the same.")
        config = build_adapter_config(self.teacher, patch_scales, UPSCALER_WIDTH)
        with torch.device("meta"):
            byte_count = sum(parameter.nbytes for parameter in Adapter(config).parameters())
        byte_count *= 1 + OPTIMIZER_STATE_COPIES[self.teacher.settings.optimizer]
        if self.group.rank == 0:  # each checkpoint is written before the previous one is deleted
            check_disk_space(self.path, byte_count * (1 if first_step else 2))

    def _restore_adapter(self, patch_scales: list[int]) -> Adapter:
        """Return a new adapter with the weights that `state` has. From then on, `state` shares their memory."""
        state = self.state
        config = build_adapter_config(self.teacher, patch_scales, UPSCALER_WIDTH if "kept" in state.upscaler else 0)
        adapter = initialize_adapter(config, self.teacher.settings.seed).to(self.teacher.device)
        if adapter.latent_upscaler:
            adapter.latent_upscaler.requires_grad_(False).load_state_dict(state.upscaler["kept"])
        if state.losses:
            adapter.load_stored_tensors(adapter.get_stored_tensors() | state.adapter)
        state.adapter = adapter.get_stored_tensors()
        return adapter

    def _export_checkpoint(self) -> TrainingResult:
        """Save a checkpoint with a learned resampler as an adapter. It is kept, so release 0.3.0 can resume it."""
        state = self.state
        config = build_adapter_config(self.teacher, state.patch_scales, len(state.adapter["lifter.layers.0.weight"]))
        sigma_range = min(RESAMPLER_MIN_SIGMA, config.sigma_range[0]), 1.0
        adapter = Adapter(replace(config, has_learned_resampler=True, sigma_range=sigma_range))
        adapter.load_stored_tensors(state.adapter)
        self._save_adapter(adapter, held_out_error={}, completed_steps=len(state.losses))
        return TrainingResult(self.path, adapter.config, is_exported=True)

    def _save_checkpoint(self) -> None:
        if self.group.rank == 0:
            save_checkpoint(self.state, self.checkpoint_path)

    def _save_adapter(self, adapter: Adapter, **results: object) -> None:
        """Save `adapter` with the training config, the latent upscaler's errors and `results` as its metadata."""
        metadata = self.state.training_config | {"lifter_steps": self.upscaler_step_count}
        adapter.config = replace(adapter.config, training=metadata | self.state.upscaler.get("report", {}) | results)
        if self.group.rank == 0:
            save_adapter(adapter, check_path_unused(self.path))
