"""Trains the latent upscaler to imitate the upscale through the VAE, on the teacher's low-resolution predictions."""

import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..adapter.latent_upscaler import LatentUpscaler, flatten_frames
from ..ops.flow import shift_sigma
from ..ops.resize import get_spatial_shape, resize_latent
from ..ops.shapes import UPSCALE_FACTOR
from ..planning.sigmas import compute_progress
from ..sampling.vae import resize_through_vae
from .checkpoint import UpscalerState
from .data import PromptSplit, TrajectoryRequest
from .optimizer import BETAS, create_scheduler
from .process_group import ProcessGroup
from .result import UpscalerErrors
from .teacher import Teacher

type LatentPair = tuple[Tensor, Tensor]  # [frames, channels, height, width] at low resolution, and from the VAE
type PhaseCallback = Callable[
    [str, int, int], None
]  # a phase's name, its work done and its total. It raises to cancel.

STEPS_PER_PAIR, MAX_PAIR_COUNT, HELD_OUT_PAIR_COUNT = 12, 1000, 12
BATCH_SIZE, CROP_SIDE, LEARNING_RATE = 4, 32, 0.002  # the side is in low-resolution latent cells
END_SIGMAS = (0.35, 0.55, 0.35, 0.75, 0.45, 0.2)  # of the low-resolution latent, at which predictions are taken
SAMPLING_STEP_COUNT = 6  # the 2p evaluations of a typical run with a late switch


def _iter_requests(teacher: Teacher, prompts: Sequence[str], count: int) -> Iterator[TrajectoryRequest]:
    rng = random.Random(f"{teacher.settings.seed} lifter {prompts[0]}")
    width, height = teacher.settings.width // UPSCALE_FACTOR, teacher.settings.height // UPSCALE_FACTOR
    fractions = [(step / SAMPLING_STEP_COUNT) ** 1.3 for step in range(SAMPLING_STEP_COUNT + 1)]
    for index in range(count):
        end_progress = compute_progress(END_SIGMAS[index % len(END_SIGMAS)], teacher.shift)
        sigmas = [*(shift_sigma(1 - end_progress * fraction, teacher.shift) for fraction in fractions), 0.0]
        yield TrajectoryRequest(prompts[index % len(prompts)], width, height, sigmas, teacher.cfg, rng.getrandbits(32))


def _iter_crops(pairs: Sequence[LatentPair], rng: random.Random) -> Iterator[LatentPair]:
    for source, target in rng.choices(pairs, k=BATCH_SIZE):
        frame, side = rng.randrange(len(source)), min(CROP_SIDE, *get_spatial_shape(source))
        top, left = (rng.randint(0, length - side) for length in get_spatial_shape(source))
        source_crop, target_crop = (
            latent[frame, :, top * scale : (top + side) * scale, left * scale : (left + side) * scale]
            for latent, scale in ((source, 1), (target, UPSCALE_FACTOR))
        )
        yield source_crop, target_crop


def train_latent_upscaler(
    teacher: Teacher, prompts: PromptSplit, state: UpscalerState, on_progress: PhaseCallback, group: ProcessGroup
) -> tuple[UpscalerState, UpscalerErrors]:
    """Return the final state and the held-out errors. Training continues from `state`, and updates it in place."""
    step_count = teacher.settings.lifter_steps
    requests = list(_iter_requests(teacher, prompts.held_out, HELD_OUT_PAIR_COUNT))
    requests += _iter_requests(teacher, prompts.training, min(MAX_PAIR_COUNT, math.ceil(step_count / STEPS_PER_PAIR)))
    sources, targets = state.setdefault("estimates", []), state.setdefault("targets", [])

    def report_progress() -> None:
        done = len(sources) + len(targets) + state.get("step", 0)
        on_progress("Latent upscaler, step", done, 2 * len(requests) + step_count)

    teacher.encode_prompts(request.prompt for request in requests)
    for request in requests[len(sources) :]:  # all before the first target, so that the VAE loads once
        sources.append(teacher.model.model.process_latent_in(teacher.sample_latent(request, "dpmpp_2m")).cpu().half())
        report_progress()
    for source in sources[len(targets) :]:
        shape = source.shape[-2] * UPSCALE_FACTOR, source.shape[-1] * UPSCALE_FACTOR
        with torch.inference_mode():
            target = resize_through_vae(teacher.family, teacher.vae, source.float(), shape)
        targets.append(target.half())
        report_progress()
    pairs = list(zip(map(flatten_frames, sources), map(flatten_frames, targets), strict=True))
    upscaler = _fit_upscaler(teacher, pairs[HELD_OUT_PAIR_COUNT:], state, report_progress)
    group.average_tensors(list(upscaler.parameters()))
    errors = _compute_errors(upscaler, pairs[:HELD_OUT_PAIR_COUNT], teacher.device)
    state = UpscalerState(tried=step_count, report={"lifter_error": {"lifter": errors.upscaler, "DCT": errors.dct}})
    if errors.is_acceptable:
        state["kept"] = upscaler.state_dict()
    return state, errors


def _fit_upscaler(
    teacher: Teacher, pairs: Sequence[LatentPair], state: UpscalerState, on_step: Callable[[], None]
) -> LatentUpscaler:
    settings, device, first_step = teacher.settings, teacher.device, state.get("step", 0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        upscaler = LatentUpscaler(teacher.architecture.latent_channels).to(device)
    optimizer = torch.optim.AdamW(upscaler.parameters(), LEARNING_RATE, BETAS, foreach=True)
    if first_step:
        upscaler.load_state_dict(state["weights"])
        optimizer.load_state_dict(state["optimizer"])
    scheduler = create_scheduler(optimizer, first_step, settings.lifter_steps, decay_fraction=1)
    for step in range(first_step, settings.lifter_steps):
        crops = _iter_crops(pairs, random.Random(f"{settings.seed} crops {step}"))
        source, target = (torch.stack(latents).to(device).float() for latents in zip(*crops, strict=True))
        with torch.autocast(device.type, torch.bfloat16, enabled=teacher.dtype == torch.bfloat16):
            upscaled = upscaler.upscale_frames(source)
        (upscaled - target).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(upscaler.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        state |= {"step": step + 1, "weights": upscaler.state_dict(), "optimizer": optimizer.state_dict()}
        scheduler.step()
        on_step()
    return upscaler


@torch.no_grad()
def _compute_errors(upscaler: LatentUpscaler, pairs: Sequence[LatentPair], device: torch.device) -> UpscalerErrors:
    upscaler_error = dct_error = variance = 0.0
    for pair in pairs:
        source, target = (latent.to(device).float() for latent in pair)
        upscaler_error += float((upscaler.upscale_frames(source) - target).square().mean())
        dct_error += float((resize_latent(source, get_spatial_shape(target)) - target).square().mean())
        variance += float(target.var())
    return UpscalerErrors(upscaler_error / variance, dct_error / variance)
