"""Samples every case with the baseline and with each contender, then scores and saves the results."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch

from ..utils.errors import DDiTError, import_optional
from ..utils.progress import ProgressCallback
from .cache import SampleCache
from .estimate import Estimate
from .report import MIN_DISTANCE_IMAGE_COUNT, Report, Row
from .results.writer import Results, save_results
from .runner import Contender, Runner, Timing, make_cancellable
from .scoring import Scorer
from .setups import build_contenders


def run_comparison(
    runner: Runner, lines: Sequence[str], output_directory: Path, progress: ProgressCallback,
    linked: Sequence[Contender] = (), extras: Sequence[str] = (), score_dtype: torch.dtype = torch.float32,
) -> Results:  # fmt: skip
    """Return the results for the set-ups in `lines` and the `linked` contenders. `extras` are in EXTRA_SCORES."""
    import_optional("matplotlib")
    linked = [replace(item, cache_key=f"{runner.baseline.cache_key} {item.cache_key}") for item in linked]
    if not (contenders := [*build_contenders(lines, runner), *linked]):
        raise DDiTError("There is nothing to compare with stock. Name a set-up, such as balanced.")
    cases, cache_directory, progress = runner.cases, output_directory / "cache", make_cancellable(progress)
    has_distances = runner.vae and len(cases) >= MIN_DISTANCE_IMAGE_COUNT
    second_cases = [case.with_second_seed() for case in cases] if has_distances else []
    if extras and not has_distances:
        raise DDiTError(f"Extra scores need at least {MIN_DISTANCE_IMAGE_COUNT} images, and a VAE.")
    # Created before the sampling, so that a missing package or model fails early.
    scorer = runner.vae and Scorer(runner, second_cases, cache_directory, progress, extras, score_dtype)
    counter, total = count(1), (len(cases) + 1) * (len(contenders) + 2) + len(second_cases)

    def advance_progress(text: str) -> None:
        progress(next(counter), total, text)

    report = Report(runner.machine, runner.settings, cases)
    timings = _sample_cases(runner, contenders, cache_directory, advance_progress, report.notes)
    caches = list(timings)
    for number, case in enumerate(second_cases, 1):
        advance_progress(f"Image {number} of {len(cases)}: stock, another seed")
        caches[0].get_timing(case)
    report.rows = [_build_row(cache.contender, timings[cache], timings[caches[0]]) for cache in caches]
    if scorer:
        scorer.add_scores(report, caches, advance_progress)
    return save_results(report, caches if scorer else [], output_directory)


def _sample_cases(
    runner: Runner, contenders: Sequence[Contender], cache_directory: Path, advance_progress: Callable[[str], None],
    errors: list[str],
) -> dict[SampleCache, list[Timing]]:  # fmt: skip
    """Return the timings by cache, with the baseline's first. A contender that fails is only listed in `errors`.

    Contenders alternate within each case, so that a drift in the machine's speed affects all of them equally.
    """
    advance_progress("Warming up stock")
    timings: dict[SampleCache, list[Timing]] = {SampleCache(cache_directory, runner, runner.baseline): []}
    for number, contender in enumerate(contenders, 1):
        if any(cache.contender.name == contender.name for cache in timings):  # votes are counted by name
            contender = replace(contender, name=f"{contender.name} ({number})")
        advance_progress(f"Warming up {contender.name}")
        try:
            timings[SampleCache(cache_directory, runner, contender)] = []
        except DDiTError as error:
            errors.append(str(error))
    for number, case in enumerate(runner.cases, 1):
        for cache in list(timings):
            advance_progress(f"Image {number} of {len(runner.cases)}: {cache.contender.name}")
            try:
                timings[cache].append(cache.get_timing(case))
            except DDiTError as error:
                if cache.contender is runner.baseline:
                    raise
                del timings[cache]
                errors.append(str(error))
    return timings


def _build_row(contender: Contender, timings: Sequence[Timing], baseline_timings: Sequence[Timing]) -> Row:
    """Return the row of `contender` with its speed and memory metrics."""
    seconds = [timing.seconds for timing in timings]
    metrics = {
        "speedup": Estimate.from_ratio([timing.seconds for timing in baseline_timings], seconds),
        "seconds": Estimate.from_mean(seconds),
        "peak_gib": Estimate(max(timing.peak_bytes for timing in timings) / 2**30),
    }
    if cost := sum(timing.cost for timing in timings):
        metrics["speedup_in_evaluations"] = Estimate(sum(timing.cost for timing in baseline_timings) / cost)
    durations, signals = defaultdict[str, list[float]](list), defaultdict[int, list[float]](list)
    for timing in timings:
        for index, (kind, duration, signal) in enumerate(timing.steps):
            durations[kind].append(duration)
            if signal is not None:
                signals[index].append(signal)
    calls = {kind: (len(values) / len(timings), statistics.median(values)) for kind, values in durations.items()}
    stats = {index: (statistics.fmean(values), statistics.pstdev(values)) for index, values in sorted(signals.items())}
    return Row(contender.name, contender.family or contender.name, metrics, calls, stats)
