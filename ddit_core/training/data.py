"""Selects the teacher's evaluations that each step trains on.

Every draw depends only on the seed and the step, so checkpoints store no data. The seed strings must not change.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.flow import shift_sigma
from ..utils.errors import DDiTError
from ..utils.prompts import MAX_PROMPT_COUNT, parse_prompts
from .process_group import ProcessGroup
from .settings import TrainingSettings

TRAJECTORY_STEP_COUNT, HELD_OUT_COUNT = 25, 4
ASPECT_RATIOS = (None, 4 / 3, None, 3 / 4, None, 5 / 3, None, 3 / 5)  # None is that of the settings
EMPTY_PROMPT_INTERVAL = 9  # without CFG, one in this many trajectories has the empty prompt
INITIAL_TRAJECTORY_COUNT, MAX_CACHED_TRAJECTORIES = 8, 64


class PromptSplit(NamedTuple):
    training: list[str]
    held_out: list[str]


def split_prompts(text: str, seed: int) -> PromptSplit:
    """Return the lines of `text`, shuffled by `seed`."""
    prompts = parse_prompts(text)
    if len(prompts) < 2:
        raise DDiTError(
            f"Training needs at least 2 different prompts, one per line, as one is held out. There are {len(prompts)}."
        )
    prompts = random.Random(seed).sample(prompts, min(len(prompts), MAX_PROMPT_COUNT))
    held_out_count = max(1, min(HELD_OUT_COUNT, len(prompts) // 5))
    return PromptSplit(prompts[held_out_count:], prompts[:held_out_count])


class TrajectoryRequest(NamedTuple):
    prompt: str
    width: int
    height: int
    sigmas: list[float]
    cfg: float
    seed: int


class Target(NamedTuple):
    """The inputs and the output of a teacher's evaluation. Each tensor has a batch axis."""

    x: Tensor
    sigma: Tensor
    denoised: Tensor
    conds: dict[str, Any]


type Example = tuple[Target, ...]  # one step of a trajectory: for its prompt and, under CFG, for the empty one


def iter_tensors(*examples: Example) -> Iterator[Tensor]:
    for example in examples:
        for *tensors, conds in example:
            yield from filter(torch.is_tensor, [*tensors, *conds.values()])


def _concatenate_targets(targets: Sequence[Target]) -> Target:
    x, sigma, denoised, conds = zip(*targets, strict=True)
    tensors = {name: torch.cat([item[name] for item in conds]) for name in conds[0] if torch.is_tensor(conds[0][name])}
    return Target(torch.cat(x), torch.cat(sigma), torch.cat(denoised), conds[0] | tensors)


def collate_examples(examples: Sequence[Example]) -> list[Example]:
    """Return one batch for each group of `examples` whose tensors have equal shapes."""
    groups: dict[tuple[torch.Size, ...], list[Example]] = {}
    for example in examples:
        groups.setdefault(tuple(tensor.shape for tensor in iter_tensors(example)), []).append(example)
    return [tuple(map(_concatenate_targets, zip(*group, strict=True))) for group in groups.values()]


@dataclass(frozen=True)
class TrajectorySampler:
    """Defines the trajectories of one process. Each runs from sigma 1 down to `min_sigma`."""

    settings: TrainingSettings
    prompts: PromptSplit
    cfg: float
    shift: float
    min_sigma: float
    group: ProcessGroup

    @property
    def targets_per_example(self) -> int:
        return 1 if self.cfg == 1 else 2

    def count_trajectories(self, step: int) -> int:
        """Return how many trajectories exist at `step`, so that each target is drawn about `reuse` times."""
        target_count = (len(self._compute_sigmas(0.5)) - 1) * self.targets_per_example
        return INITIAL_TRAJECTORY_COUNT + step * self.settings.batch_size // (self.settings.reuse * target_count)

    def get_training_request(self, index: int) -> TrajectoryRequest:
        prompts, global_index = self.prompts.training, index * self.group.world_size + self.group.rank
        is_empty = self.cfg == 1 and (index + 1) % EMPTY_PROMPT_INTERVAL == 0
        prompt = "" if is_empty else prompts[global_index % len(prompts)]
        return self._build_request(prompt, index, f"train {global_index}")

    def get_held_out_request(self, index: int) -> TrajectoryRequest:
        return self._build_request(self.prompts.held_out[index % len(self.prompts.held_out)], index, f"test {index}")

    def list_used_prompts(self) -> list[str]:
        count = min(self.count_trajectories(self.settings.steps), EMPTY_PROMPT_INTERVAL * len(self.prompts.training))
        return [*self.prompts.held_out, *(self.get_training_request(index).prompt for index in range(count))]

    def _build_request(self, prompt: str, index: int, seed_key: str) -> TrajectoryRequest:
        rng = random.Random(f"{self.settings.seed} {seed_key}")
        width, height = self.settings.width, self.settings.height
        if aspect_ratio := ASPECT_RATIOS[index % len(ASPECT_RATIOS)]:
            side = math.sqrt(width * height)
            width, height = (32 * round(side * aspect_ratio**power / 32) for power in (0.5, -0.5))
        sigmas = self._compute_sigmas(rng.uniform(0.02, 0.98))
        return TrajectoryRequest(prompt, width, height, sigmas, self.cfg, rng.getrandbits(32))

    def _compute_sigmas(self, offset: float) -> list[float]:
        """Return 1, a `simple` schedule moved by `offset` of a step, and 0. Random offsets cover every sigma."""
        fractions = ((step + offset) / TRAJECTORY_STEP_COUNT for step in range(TRAJECTORY_STEP_COUNT))
        sigmas = (shift_sigma(1 - fraction, self.shift) for fraction in fractions)
        return [1.0, *(sigma for sigma in sigmas if sigma >= self.min_sigma), 0.0]


def filter_examples(examples: Sequence[Example], min_sigma: float) -> list[Example]:
    return [example for example in examples if float(example[0].sigma) >= min_sigma]


class TrajectoryCache:
    """Holds the held-out examples, and the newest training trajectories within `cache_mb`, sampled on first use."""

    def __init__(self, sampler: TrajectorySampler, sample: Callable[[TrajectoryRequest], list[Example]]) -> None:
        self.sampler, self.sample = sampler, sample
        self.trajectories: dict[int, list[Example]] = {}
        held_out = [sample(sampler.get_held_out_request(index)) for index in range(HELD_OUT_COUNT)]
        self.held_out = [example for examples in held_out for example in examples]
        # The targets of a trajectory share their conds, so each tensor counts once.
        byte_count = max(sum(tensor.nbytes for tensor in set(iter_tensors(*examples))) for examples in held_out)
        self.capacity = min(MAX_CACHED_TRAJECTORIES, sampler.settings.cache_mb * 2**20 // byte_count)
        if not self.capacity:
            raise DDiTError(f"One trajectory takes {math.ceil(byte_count / 2**20)} MiB. Raise cache_mb above that.")

    def draw_examples(self, step: int, patch_scale: int, min_sigma: float) -> list[Example]:
        """Return examples of one aspect ratio, at or above `min_sigma`. 4p spans fewer sigmas, so it gets half."""
        sampler, settings, count = self.sampler, self.sampler.settings, self.sampler.count_trajectories(step)
        window = range(max(0, count - self.capacity), count)
        self.trajectories = {index: examples for index, examples in self.trajectories.items() if index in window}
        rng = random.Random(f"{settings.seed} draw {sampler.group.rank} {step} {patch_scale}")
        aspect_ratio = ASPECT_RATIOS[rng.choice(window) % len(ASPECT_RATIOS)]
        candidates = [index for index in window if ASPECT_RATIOS[index % len(ASPECT_RATIOS)] == aspect_ratio]
        example_count = max(1, settings.batch_size * 2 // patch_scale // sampler.targets_per_example)
        indices = rng.choices(candidates, k=example_count)
        for index in indices:
            if index not in self.trajectories:
                self.trajectories[index] = self.sample(sampler.get_training_request(index))
        return [rng.choice(filter_examples(self.trajectories[index], min_sigma)) for index in indices]
