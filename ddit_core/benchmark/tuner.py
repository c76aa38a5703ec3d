"""Searches for the schedule that is closest to the baseline on one model, at a target speed-up."""

import copy
import json
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..adapter.directory import load_adapter_for_model
from ..models.base import get_model_family
from ..ops.resize import get_spatial_shape
from ..ops.shapes import UPSCALE_FACTOR
from ..planning.config import FEW_STEP_COUNT, MAX_BUDGET, ScheduleConfig
from ..planning.constraints import FEW_STEPS_REASON
from ..sampling.wrapper import apply_ddit
from ..utils.errors import DDiTError, import_optional
from ..utils.files import compute_digest, get_file_fingerprint, open_atomic
from ..utils.progress import ProgressCallback
from .advice import format_case_count
from .cache import SampleCache, get_cached_features
from .estimate import GROUP_COUNT, Estimate
from .runner import Contender, Runner, make_cancellable
from .scores.dino import Dino
from .scores.metrics import Moments, compute_frechet_distance, compute_psnr, estimate_distance
from .settings import Case

MIN_BUDGET = 3  # evaluations; a smaller budget leaves nothing to place
MIN_LATE_SWITCH_SIGMA = 0.3  # the lower bound of the search for floor_2p, with a VAE
HELD_OUT_DIVISOR = 3  # a third of the cases are held out

type Inputs = dict[str, Any]  # of DDiT Schedule


def build_config(inputs: Inputs) -> ScheduleConfig:
    return ScheduleConfig("tuned").with_inputs(**inputs)


@dataclass(frozen=True)
class TuningResult:
    inputs: Inputs
    headline: str
    lines: list[str]

    @property
    def summary(self) -> str:
        values = " ".join(f"{name}={value:g}" for name, value in self.inputs.items() if isinstance(value, float))
        return "\n".join([self.headline, *self.lines, f"In DDiT Schedule: guarded {values}, with safe_floors on."])


@dataclass(frozen=True)
class Score:
    inputs: Inputs
    distance: Estimate  # Fréchet, over DINOv2 patch features, to the baseline's images of the same seeds
    psnr: float
    speedup: float

    def __str__(self) -> str:
        distance = self.distance.format_value(0)
        return f"{self.speedup:.1f}x faster, distance from stock {distance}, PSNR {self.psnr:.1f} dB"


class Tuner:
    """Tunes DDiT with the adapter at `adapter_path`, if any, on the model and the cases of `runner`."""

    def __init__(self, runner: Runner, adapter_path: Path | None, output_directory: Path) -> None:
        family, shape = get_model_family(runner.baseline.model), get_spatial_shape(runner.latent)
        if constraint := family.get_flow_constraint():
            raise DDiTError(f"There is nothing to tune: {constraint}.")
        self.runner, self.adapter_path, self.cache_directory = runner, adapter_path, output_directory / "cache"
        self.adapter = load_adapter_for_model(family.model, adapter_path) if adapter_path else None
        sigmas = family.profile.compute_min_sigmas(shape)
        sigmas = self.adapter.config.adjust_min_sigmas(sigmas) if self.adapter else sigmas
        if runner.upscale_vae and UPSCALE_FACTOR in sigmas:
            sigmas[UPSCALE_FACTOR] = min(sigmas[UPSCALE_FACTOR], MIN_LATE_SWITCH_SIGMA)
        self.min_sigmas = {scale: sigmas[scale] for scale in sigmas if family.profile.is_large_enough(shape, scale)}

    def tune_schedule(self, speedup: float, time_limit: float, progress: ProgressCallback) -> TuningResult:
        """Return the result of a search of `time_limit` seconds, from the cache if it has run before."""
        if len(self.runner.cases) < 2:
            raise DDiTError("Tuning needs a count of at least 2, as a third of the images are held out.")
        defaults = self._get_default_inputs(speedup)
        baseline = SampleCache(self.cache_directory, self.runner, self.runner.baseline)
        adapter_key = self.adapter_path and get_file_fingerprint(self.adapter_path)
        path = baseline.directory / f"tuned-{compute_digest(adapter_key, self.runner.cases, speedup, time_limit)}.json"
        with suppress(OSError, ValueError, TypeError, DDiTError):  # the file is missing or corrupt
            build_config((result := TuningResult(**json.loads(path.read_bytes()))).inputs)
            return result
        result = self._run_search(defaults, baseline, time_limit, make_cancellable(progress))
        with open_atomic(path) as file:
            file.write(json.dumps(asdict(result)).encode())
        return result

    def _get_default_inputs(self, speedup: float) -> Inputs:
        if (steps := self.runner.settings.steps) <= FEW_STEP_COUNT:
            raise DDiTError(f"There is nothing to tune: {FEW_STEPS_REASON}.")
        if not MIN_BUDGET <= (budget := round(steps / speedup, 1)) <= min(MAX_BUDGET, steps - 1):
            raise DDiTError(
                f"A speed-up of {speedup:g} leaves {budget:g} of {steps} steps' work. It must leave at least "
                f"{MIN_BUDGET}, at most {MAX_BUDGET:g}, and save at least one. Change the speed-up or the steps."
            )
        spacing = {"front_load": ScheduleConfig.front_load, "last_gap": ScheduleConfig.last_gap}
        return {"mode": "guarded", "budget": budget, "floor_2p": 0.0, "floor_4p": 0.0, **spacing, "safe_floors": True}

    def _suggest_inputs(self, trial: Any) -> Inputs:
        bounds = {f"floor_{scale}p": sigma for scale, sigma in self.min_sigmas.items()}
        return {  # the sigmas are rounded up, to stay above their bounds
            **{name: min(1.0, round(trial.suggest_float(name, low, 1) + 0.0005, 3)) for name, low in bounds.items()},
            "front_load": round(trial.suggest_float("front_load", 1, 3), 2),
            "last_gap": round(trial.suggest_float("last_gap", 0.15, 1), 2),
        }

    def _build_contender(self, inputs: Inputs) -> Contender:
        adapter = copy.deepcopy(self.adapter)  # ComfyUI reports a leak if weights outlive their patcher
        model = apply_ddit(self.runner.baseline.model, build_config(inputs), adapter, self.runner.upscale_vae)
        return replace(self.runner.baseline, name="A trial", model=model)

    def _run_search(
        self, defaults: Inputs, baseline: SampleCache, time_limit: float, progress: ProgressCallback
    ) -> TuningResult:
        """Return the best result. The baseline and `defaults` are always sampled, even past `time_limit`."""
        optuna, dino = import_optional("optuna"), Dino(progress)
        start_time, cases, sample_case = time.monotonic(), self.runner.cases, self.runner.sample_case
        held_out_count = max(1, len(cases) // HELD_OUT_DIVISOR)
        held_out_cases, search_cases = cases[:held_out_count], cases[held_out_count:]

        def report_progress(text: str) -> None:
            progress(round(min(time_limit, time.monotonic() - start_time)), round(time_limit), text)

        def get_baseline_features(case: Case) -> Tensor:
            report_progress(f"Stock, image {cases.index(case) + 1} of {len(cases)}")
            return get_cached_features(self.cache_directory, dino, baseline.get_frames(case))

        held_out_target = Moments(map(get_baseline_features, held_out_cases), GROUP_COUNT)
        search_target = Moments(map(get_baseline_features, search_cases))

        def compute_objective(inputs: Inputs) -> float:
            contender = self._build_contender(inputs)
            moments = Moments(dino(sample_case(contender, case)[0]) for case in search_cases)
            return compute_frechet_distance(moments, search_target)

        def score_held_out(inputs: Inputs) -> Score:
            contender, moments, psnrs, seconds = self._build_contender(inputs), Moments((), GROUP_COUNT), [], 0.0
            for case in held_out_cases:
                frames, timing = sample_case(contender, case)
                moments.add_features(dino(frames))
                psnrs.append(compute_psnr(frames, baseline.get_frames(case)))
                seconds += timing.seconds
            speedup = sum(baseline.get_timing(case).seconds for case in held_out_cases) / seconds
            return Score(inputs, estimate_distance(moments, held_out_target), statistics.fmean(psnrs), speedup)

        report_progress("The default schedule")
        trial_start_time = time.monotonic()
        best_distance, best_inputs, default_score = compute_objective(defaults), defaults, score_held_out(defaults)
        reserved_seconds = time.monotonic() - trial_start_time  # for one more trial and the last held-out score
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=cases[0].seed % 2**32))
        while time.monotonic() + reserved_seconds < start_time + time_limit:
            report_progress(f"Schedule {len(study.trials) + 2}; the least distance so far is {best_distance:.0f}")
            inputs = defaults | self._suggest_inputs(trial := study.ask())
            study.tell(trial, distance := compute_objective(inputs))
            if distance < best_distance:
                best_distance, best_inputs = distance, inputs
        best_score = None if best_inputs is defaults else score_held_out(best_inputs)
        return _select_result(default_score, best_score, held_out_cases, len(study.trials) + 1)


def _select_result(default: Score, best: Score | None, held_out: Sequence[Case], trial_count: int) -> TuningResult:
    """Return `best` if it beats `default` on the `held_out` cases, or else `default`."""
    lines = [f"Schedules tried: {trial_count}.", f"Default: {default}."]
    if best is None:
        headline = f"{default.speedup:.1f}x faster with the default: the search found no better."
        return TuningResult(default.inputs, headline, lines)
    difference = best.distance - default.distance
    significance = f"Cannot tell the best found from the default with {format_case_count(held_out)} held out."
    if sign := difference.get_sign(len(held_out)):
        significance = f"The best found is {'closer to' if sign < 0 else 'further from'} stock than the default."
    elif difference.error is None:
        significance += f" It takes a count of at least {2 * HELD_OUT_DIVISOR}."
    elif sample_size := difference.find_sample_size(len(held_out)):
        significance += f" It would take a count of about {HELD_OUT_DIVISOR * sample_size}."
    score, name = (best, "the best found") if difference.value < 0 else (default, "the default")
    lines = [significance, *lines, f"Best found: {best}."]
    return TuningResult(score.inputs, f"{score.speedup:.1f}x faster with {name}.", lines)
