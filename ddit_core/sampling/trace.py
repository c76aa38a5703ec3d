"""The record of one sampling run, and its description for the user."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..ops.patch_signal import Signal
from ..ops.shapes import BASE_PATCH_SCALE, PATCH_SCALE_NAMES, PATCH_SCALES, format_patch_scale
from ..planning.types import MIN_SPEEDUP, Constraint

FORECAST, CACHED, OMITTED = SKIPPED_KINDS = "forecast", "cached", "left out"
STEP_KIND_LABELS = {  # each follows a step count on the screen
    **{kind: f"{'in' if kind == 'p' else 'on'} {name}" for kind, name in PATCH_SCALE_NAMES.items()},
    **dict.fromkeys((FORECAST, OMITTED), "skipped"),
    CACHED: "skipped by the cache",
}


def build_legend(step_kinds: Iterable[str]) -> dict[str, str]:
    """Return texts such as '3 on large patches', by kind. Kinds with one label are counted under the first."""
    counts = Counter(STEP_KIND_LABELS[kind] for kind in step_kinds)
    return {kind: f"{counts.pop(label)} {label}" for kind, label in STEP_KIND_LABELS.items() if label in counts}


@dataclass
class StepRecord:
    """One of the user's steps, with all the model calls that the sampler makes in it."""

    index: int
    sigma: float
    patch_scale: int  # of the evaluation, or of those that a forecast extrapolates
    reason: str
    skip_kind: str | None = None  # one of SKIPPED_KINDS, or None if the model ran
    signal: Signal | None = None  # the latest
    token_count: int = 0
    cost: float = 0.0  # in full-resolution evaluations
    seconds: float = 0.0

    @property
    def kind(self) -> str:
        return self.skip_kind or format_patch_scale(self.patch_scale)


@dataclass(frozen=True)
class ThresholdCrossing:
    index: int
    patch_scale: int
    signal: float


@dataclass
class Trace:
    """In a batch, the signals and decisions are the first item's."""

    name: str
    config_note: str = ""  # why these settings ran, if the user has not chosen them
    steps: list[StepRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why the run was not faster
    hint: str = ""  # what connecting the VAE would gain
    baseline_cost: float = 0.0  # in full-resolution evaluations
    vae_cost: float = 0.0  # the part of `cost` that the VAE takes
    upscaler_name: str | None = None  # None for the DCT
    saved_count: int = 0  # the planned evaluations that the error controller removed
    threshold: float | None = None  # only in `paper` mode
    threshold_start_index: int = 0
    crossing: ThresholdCrossing | None = None
    heatmap: np.ndarray | None = None  # the signal over the image, summed over the steps

    def add_notes(self, *notes: Constraint | str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *map(str, notes)]))

    def record_baseline_rerun(self, reason: str) -> None:
        """Replace the record of the accelerated run, whose result was discarded for `reason`."""
        vars(self).update(vars(Trace(self.name, self.config_note, notes=[reason])))

    @property
    def counts(self) -> Counter[str]:
        return Counter(step.kind for step in self.steps)

    @property
    def cost(self) -> float:
        return sum(step.cost for step in self.steps)

    @property
    def speedup(self) -> float:
        """Estimated from the profile's costs, and not from the clock."""
        return self.baseline_cost / self.cost if self.cost else 1.0

    @property
    def is_baseline(self) -> bool:
        return self.counts.keys() <= {format_patch_scale(BASE_PATCH_SCALE)} and self.speedup <= 1

    @property
    def headline(self) -> str:
        gain = f"About {self.speedup:.1f}x faster" if self.speedup >= MIN_SPEEDUP else "No faster"
        return "Ran as stock" if self.is_baseline else f"{gain} ({self.name})"

    @property
    def remarks(self) -> list[str]:
        notes = (f"{note[0].upper()}{note[1:]}." for note in self.notes)
        upscale = self.upscaler_name and f"Large patches were upscaled by {self.upscaler_name}."
        return [remark for remark in (*notes, upscale, self.hint, self.config_note) if remark]

    @property
    def summary(self) -> str:
        steps = f"Steps: {', '.join(build_legend(step.kind for step in self.steps).values())}."
        return " ".join([f"DDiT: {self.headline}.", *[steps] * (not self.is_baseline), *self.remarks])

    def describe_decisions(self) -> str:
        """Return sentences on why the patch scale changed, and on evaluations that were removed."""
        sentences, switches = [], [pair for pair in pairwise(self.steps) if pair[1].patch_scale < pair[0].patch_scale]
        if crossing := self.crossing:
            sentences.append(
                f"This image left {format_patch_scale(crossing.patch_scale)} because its detail had begun to change: "
                f"at step {crossing.index + 1} the signal was {crossing.signal:.2g}, "
                f"and the threshold is {self.threshold:g}."
            )
        elif switches:
            scale, step = format_patch_scale(switches[-1][0].patch_scale), switches[-1][1]
            cause = "The signal stayed under the threshold" if self.threshold else "The plan is the same for any prompt"
            sentences.append(f"{cause}, and {scale} ended after step {step.index}: {step.reason}.")
        if self.saved_count:
            sentences.append(
                f"Forecasts proved good, so {self.saved_count} of the planned evaluations could be left out."
            )
        return " ".join(sentences)

    def format_table(self) -> str:
        """Return the summary, and then one line per step."""

        def format_row(step: StepRecord) -> str:
            signals = "".join(f"{step.signal[scale]:10.1e}" if step.signal else f"{'-':>10}" for scale in PATCH_SCALES)
            work = f"{step.token_count:8}{step.seconds * 1000:9.1f}"
            return f"{step.index + 1:4} {step.sigma:6.3f}  {step.kind:8}{signals}{work}  {step.reason}"

        signal_columns = "".join(f"{'signal ' + format_patch_scale(scale):>10}" for scale in PATCH_SCALES)
        columns = f"step  sigma  {'size':8}{signal_columns}{'tokens':>8}{'ms':>9}  why" if self.steps else ""
        header = [self.summary, self.describe_decisions(), self.threshold and f"Threshold {self.threshold:g}", columns]
        return "\n".join([*map(str, filter(None, header)), *map(format_row, self.steps)])
