"""Samples and decodes the cases of a comparison, as KSampler and VAEDecode do."""

import logging
import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import node_helpers
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..models.base import get_model_family
from ..planning.profile import compute_reference_cost_factor
from ..sampling.cleanup import release_sampling_state
from ..sampling.step_caches import StepCaches, clone_input
from ..sampling.text_encoder import encode_prompts, validate_text_encoder
from ..sampling.vae import validate_vae
from ..sampling.wrapper import collect_traces, remove_ddit
from ..utils.errors import DDiTError
from ..utils.options import validate_value
from ..utils.progress import ProgressCallback
from ..utils.prompts import is_blank
from .dataset import Dataset
from .meter import measure_run
from .scores.references import list_reference_paths, read_reference
from .settings import WARMUP_CASE, Case, CompareSettings, create_cases
from .two_pass import TwoPass

CHOICES = {"sampler_name": comfy.samplers.KSampler.SAMPLERS, "scheduler": comfy.samplers.KSampler.SCHEDULERS}


@dataclass(frozen=True)
class Contender:
    name: str
    cache_key: str  # differs between contenders whose images may differ
    model: Any
    sampler: Any = None  # a SAMPLER, which replaces `sampler_name`
    overrides: dict[str, Any] = field(default_factory=dict)  # of CompareSettings
    family: str = ""  # the plot connects the contenders of one family
    two_pass: TwoPass | None = None


@dataclass(frozen=True)
class Timing:
    seconds: float  # without loading, text encoding and decoding
    cost: float  # in full-resolution evaluations, or 0 if they cannot be counted
    peak_bytes: int
    steps: list[tuple[str, float, float | None]]  # from DDiT's trace: the kind, the seconds and the signal at 2p


def validate_choices(settings: CompareSettings) -> None:
    """Raise DDiTError for an unknown sampler or scheduler in `settings`, which ComfyUI would silently replace."""
    for name, options in CHOICES.items():
        validate_value(name, getattr(settings, name), {"options": options})


def make_cancellable(progress: ProgressCallback) -> ProgressCallback:
    """Return `progress`, preceded by ComfyUI's check for an interrupt."""

    def report_progress(done: int, total: int, text: str) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        progress(done, total, text)

    return report_progress


class Runner:
    """Holds `model` and the encoded `prompts`. Blank `prompts` select those of `dataset`. `vae` may be None."""

    def __init__(
        self, model: ModelPatcher, clip: Any, vae: Any, dataset: Dataset, prompts: str, settings: CompareSettings,
        cache_key: str, reference_directory: Path | None = None,
    ) -> None:  # fmt: skip
        validate_choices(settings)
        validate_text_encoder(family := get_model_family(model), clip)
        self.reference_paths = list_reference_paths(reference_directory) if reference_directory else []
        self.vae, self.dataset, self.settings = vae, dataset, settings
        self.cases = create_cases(dataset.get_evaluation_prompts() if is_blank(prompts) else prompts, settings)
        try:
            self.upscale_vae = vae and validate_vae(model, vae)
        except DDiTError as error:  # a comparison needs only a decoder
            logging.warning("DDiT is measured without the VAE. %s", error)
            self.upscale_vae = None
        self.baseline = Contender("stock", cache_key, remove_ddit(model))
        self.latent = torch.zeros(family.get_latent_size(settings.width, settings.height, settings.frames))
        self.full_token_count = 0  # measured in the first run, which is the baseline's
        device = model.load_device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {platform.machine()}"
        self.machine = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
        texts = [dataset.get_model_prompt(case.prompt) for case in (WARMUP_CASE, *self.cases)]
        self.conditionings = encode_prompts(clip, [settings.negative, *texts])

    def iter_references(self) -> Iterator[Tensor]:
        """Yield the frames of each reference file, or else the dataset's ground truth for each case that has one."""
        height, width, frame_count = self.settings.height, self.settings.width, math.prod(self.latent.shape[2:-2])
        yield from (read_reference(path, width, height) for path in self.reference_paths)
        for case in () if self.reference_paths else self.cases:
            if (frames := self.dataset.get_references(case.prompt, height, width, frame_count, case.seed)) is not None:
                yield frames

    @torch.inference_mode()
    def sample_case(self, contender: Contender, case: Case) -> tuple[Tensor, Timing]:
        """Return uint8 [frames, height, width, 3], which is empty without a VAE, and the timing."""
        try:
            latent, timing = self._sample_latent(contender, case)
            frames = self.vae.decode(latent).flatten(0, -4).cpu() if self.vae else torch.empty(0)
        except comfy.model_management.InterruptProcessingException:
            raise
        except Exception as error:  # another pack can raise anything
            raise DDiTError(f"{contender.name} failed: {type(error).__name__}: {error}") from error
        return (frames.clamp(0, 1) * 255).round().byte(), timing

    def _sample_latent(self, contender: Contender, case: Case) -> tuple[Tensor, Timing]:
        settings, model = replace(self.settings, **contender.overrides), contender.model
        if StepCaches(model.model_options).easy:  # or EasyCache turns a float32 model's image into noise
            model, wrapper_type = model.clone(), WrappersMP.DIFFUSION_MODEL
            model.wrappers[wrapper_type] = {"ddit.clone_input": [clone_input], **model.wrappers.get(wrapper_type, {})}
        sampler = contender.sampler or comfy.samplers.sampler_object(settings.sampler_name)
        family, sampler_names = get_model_family(model), (settings.sampler_name, settings.scheduler)
        sigmas = comfy.samplers.KSampler(model, settings.steps, model.load_device, *sampler_names).sigmas
        conds = [self.conditionings[text] for text in (self.dataset.get_model_prompt(case.prompt), settings.negative)]
        if (source := self.dataset.get_source_image(case.prompt, settings.height, settings.width)) is not None:
            values = {"reference_latents": [self.vae.encode(source / 255)]}  # as ReferenceLatent sets it
            conds = [node_helpers.conditioning_set_values(cond, values) for cond in conds]

        def run_sampler(noise: Tensor, sigmas: Tensor, latent: Tensor, return_denoised: bool = False) -> Tensor:
            last_step: dict[str, Tensor] = {}
            output = comfy.sample.sample_custom(
                model, noise, settings.cfg, sampler, sigmas, *conds, latent, disable_pbar=True, seed=case.seed,
                callback=lambda _, denoised, *args: last_step.update(denoised=denoised),
            )  # fmt: skip
            release_sampling_state()
            return (model.model.process_latent_out(last_step["denoised"]) if return_denoised else output).cpu()

        comfy.model_management.load_models_gpu([model])  # before the timing starts
        with collect_traces() as traces, measure_run(model) as measurement:
            if contender.two_pass:
                latent = contender.two_pass.sample_latent(run_sampler, family, self.vae, sigmas, self.latent, case.seed)
            else:
                latent = run_sampler(comfy.sample.prepare_noise(self.latent, case.seed), sigmas, self.latent)
        cost, reference_ratio = 0.0, float(source is not None)
        if measurement.passes:
            self.full_token_count = self.full_token_count or max(count for _, count in measurement.passes)
            costs, cond_count = family.profile.with_references(reference_ratio).costs, 1 if settings.cfg == 1 else 2
            cost = measurement.compute_cost(costs, self.full_token_count) / cond_count
            cost += sum(trace.vae_cost for trace in traces)
            if contender.two_pass:
                cost += (family.estimate_vae_cost(self.vae) or 0) / compute_reference_cost_factor(reference_ratio)
        records = [step for trace in traces for step in trace.steps]
        steps = [(step.kind, step.seconds, step.signal[2] if step.signal else None) for step in records]
        return latent, Timing(measurement.seconds, cost, measurement.peak_bytes, steps)
