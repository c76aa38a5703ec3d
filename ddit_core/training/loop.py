"""The optimizer steps and the loss for an adapter's layers."""

import math
from collections.abc import Sequence

import torch
from comfy.k_diffusion.utils import append_dims
from torch import Tensor

from ..adapter.layers import Adapter
from ..utils.errors import DDiTError
from .adapter_config import compute_training_min_sigma
from .checkpoint import Checkpoint
from .data import Example, PromptSplit, Target, TrajectoryCache, TrajectorySampler, collate_examples, filter_examples
from .optimizer import OPTIMIZER_STATE_COPIES, create_optimizer, create_scheduler
from .process_group import ProcessGroup
from .teacher import Teacher

DECAY_FRACTION = 0.7  # of the steps, over which the learning rate falls to 0
INITIAL_LOSS_SCALE, LOSS_SCALE_BACKOFF = 2.0**20, 0.25  # for fp16, whose gradients would underflow
MIN_WEIGHTING_SIGMA = 0.3  # below it, a weight of 1 / sigma would let a few late steps dominate the loss


def compute_velocity_error(denoised: Tensor, target: Target) -> Tensor:
    """Return the error of `denoised` as one of the velocity, attenuated below MIN_WEIGHTING_SIGMA."""
    sigma = append_dims(target.sigma.to(denoised), denoised.ndim)
    return (denoised - target.denoised.to(denoised)) / sigma.clamp(min=MIN_WEIGHTING_SIGMA)


def compute_loss(predictions: Sequence[Tensor], batch: Example, cfg: float) -> Tensor:
    """Return the loss per item of `batch`: the mean over the conditional prediction and, under `cfg`, the guided."""
    conditional, *unconditional = map(compute_velocity_error, predictions, batch)
    errors = [conditional, *(torch.lerp(error, conditional, cfg) for error in unconditional)]
    return torch.stack([error.flatten(1).square().mean(1) for error in errors]).mean(0)


class TrainingLoop:
    """Continues from `state`, and updates it after each step."""

    def __init__(
        self, teacher: Teacher, adapter: Adapter, prompts: PromptSplit, state: Checkpoint, group: ProcessGroup
    ) -> None:
        self.teacher, self.adapter, self.state, self.group, self.sample_count = teacher, adapter, state, group, 0
        settings, config = teacher.settings, adapter.config
        self.min_sigmas = {
            scale: compute_training_min_sigma(teacher, sigma) for scale, sigma in config.min_sigmas.items()
        }
        self.parameters = [parameter for parameter in adapter.parameters() if parameter.requires_grad]
        self.optimizer = create_optimizer(settings.optimizer, self.parameters, settings.learning_rate)
        if state.losses:
            self.optimizer.load_state_dict(state.optimizer)
        self.scheduler = create_scheduler(self.optimizer, len(state.losses), settings.steps, DECAY_FRACTION)
        state.loss_scale = state.loss_scale or (INITIAL_LOSS_SCALE if teacher.dtype == torch.float16 else 1)
        self.scaler = torch.amp.GradScaler(teacher.device.type, state.loss_scale, enabled=state.loss_scale > 1)
        self._reserve_memory()
        sampler = TrajectorySampler(settings, prompts, teacher.cfg, teacher.shift, config.sigma_range[0], group)
        teacher.encode_prompts(sampler.list_used_prompts())
        self.cache = TrajectoryCache(sampler, teacher.sample_trajectory)

    def _reserve_memory(self) -> None:
        """Reserve memory for the gradients, their all-reduce buffer, and optimizer state that is not allocated yet."""
        state_copies = 0 if self.optimizer.state else OPTIMIZER_STATE_COPIES[self.teacher.settings.optimizer]
        copy_count = 1 + (self.group.world_size > 1) + state_copies
        self.teacher.reserved_bytes = copy_count * sum(parameter.nbytes for parameter in self.parameters)

    def run_step(self) -> None:
        """Take one optimizer step. If the gradients overflow, it is repeated at a lower loss scale, and not skipped."""
        state, step = self.state, len(self.state.losses)
        examples = {scale: self.cache.draw_examples(step, scale, sigma) for scale, sigma in self.min_sigmas.items()}
        while True:
            losses = self._compute_gradients(examples)
            if math.isfinite(torch.nn.utils.clip_grad_norm_(self.parameters, 1.0) + losses.sum()):
                break
            if state.loss_scale <= 1 or not losses.isfinite().all():
                advice = "Lower learning_rate under a new name, or load" if step else "Load"
                raise DDiTError(f"The loss is not finite at step {step + 1}. {advice} the model in bf16.")
            state.loss_scale *= LOSS_SCALE_BACKOFF
            self.scaler.update(state.loss_scale)
        self.scaler.step(self.optimizer)
        self.scaler.update(state.loss_scale)  # it never grows, since checkpoints do not store the growth counter
        self.optimizer.zero_grad()
        state.losses.append(dict(zip(examples, losses.tolist(), strict=True)))
        state.optimizer = self.optimizer.state_dict()
        self.scheduler.step()
        self.sample_count += self.group.world_size * sum(len(item) for items in examples.values() for item in items)
        self._reserve_memory()

    def _compute_gradients(self, examples_by_scale: dict[int, list[Example]]) -> Tensor:
        """Set the unscaled gradients, and return the loss per patch scale. Both are means over the processes."""
        losses = torch.zeros(len(examples_by_scale), device=self.teacher.device)
        self.optimizer.zero_grad()
        for index, (scale, examples) in enumerate(examples_by_scale.items()):
            for batch in collate_examples(examples):
                predictions = [self.teacher.apply_low_resolution(target, scale, self.adapter) for target in batch]
                loss = compute_loss(predictions, batch, self.teacher.cfg).sum() / len(examples)
                self.scaler.scale(loss).backward()
                losses[index] += loss.detach()
        self.group.average_tensors([losses, *(weight.grad for weight in self.parameters if weight.grad is not None)])
        self.scaler.unscale_(self.optimizer)
        return losses

    @torch.no_grad()
    def compute_held_out_error(self, patch_scale: int, uses_adapter: bool) -> float:
        """Return the mean squared velocity error on the held-out prompts, of the adapter or else of `built-in`."""
        adapter = self.adapter if uses_adapter else None
        examples = filter_examples(self.cache.held_out, self.min_sigmas[patch_scale])
        targets = [target for example in examples for target in example]
        predictions = (self.teacher.apply_low_resolution(target, patch_scale, adapter) for target in targets)
        errors = map(compute_velocity_error, predictions, targets)
        return float(sum(error.square().mean() for error in errors)) / len(targets)
