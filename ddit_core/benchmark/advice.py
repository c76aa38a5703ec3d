"""Summarizes a report for the user. Each claim is significant at the 95% level."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..utils.prompts import MAX_PROMPT_COUNT
from .estimate import Estimate
from .report import MIN_DISTANCE_IMAGE_COUNT, Report, Row
from .settings import Case

SAME_IMAGE_PSNR = 30.0  # dB; another composition has about 20
DISTANCE_TOLERANCE = 10.0  # about half the excess distance of mini-FLUX at 11 steps in place of 50


@dataclass(frozen=True)
class Advice:
    recommendation: str
    summaries: list[str]  # one per set-up in the report's order, then the report's notes
    comparisons: list[str]  # between set-ups that are adjacent in speed


def format_case_count(cases: Sequence[Case]) -> str:
    """Return a text such as '4 prompts', or '8 images' if prompts repeat in `cases`."""
    noun = "prompt" if len({case.prompt for case in cases}) == len(cases) else "image"
    return f"{len(cases)} {noun}{'s' * (len(cases) > 1)}"


def _describe_inconclusive(cases: Sequence[Case], *differences: Estimate) -> str:
    """Return a sentence with the sample size at which one of `differences` would be significant."""
    if all(difference.error is None for difference in differences):
        remedy = f"It takes at least {MIN_DISTANCE_IMAGE_COUNT}"
    elif sizes := [size for difference in differences if (size := difference.find_sample_size(len(cases)))]:
        remedy = f"It would take about {min(sizes)}"
    else:
        remedy = f"Even {MAX_PROMPT_COUNT:,} would not show a difference"
    return f"cannot tell with {format_case_count(cases)}. {remedy}."


def _assess_quality(report: Report, row: Row) -> tuple[bool, str]:
    """Return whether `row` is shown to be as good as the baseline, and a description of its quality."""
    count, psnr, excess = len(report.cases), row.metrics.get("psnr"), row.metrics.get("excess_distance")
    if psnr is None:
        return False, "not measured."
    if (psnr - SAME_IMAGE_PSNR).get_sign(count) > 0:
        return True, "nearly stock's own image."
    if excess is None:
        return False, _describe_inconclusive(report.cases)
    over_tolerance = excess - DISTANCE_TOLERANCE
    if over_tolerance.get_sign(count) < 0:
        return True, "as good as stock, though the image may change."
    if excess.get_sign(count) > 0:
        return False, "further from stock's look than another seed."
    decisive = [estimate for estimate, sign in ((over_tolerance, -1), (excess, 1)) if estimate.value * sign > 0]
    return False, _describe_inconclusive(report.cases, *decisive)


def _summarize_row(report: Report, row: Row) -> str:
    speedup = row.metrics["speedup"]
    text = f"{speedup.value:.1f}x faster" if speedup.value >= 1 else f"{1 / speedup.value:.1f}x slower"
    if speedup.error is not None and not (speedup - 1).get_sign(len(report.cases)):
        text = f"{speedup.value:.1f}x stock's speed, which is within the error"
    return f"{row.name}: {text}. Quality: {_assess_quality(report, row)[1]}"


def _recommend_setup(report: Report) -> str:
    count, rows = len(report.cases), report.rows[1:]
    if not rows:
        return "No set-up ran."
    if "psnr" not in rows[0].metrics:
        return "This model makes no images, so only speed was measured."
    lossless = {row.name: row.metrics["speedup"] for row in rows if _assess_quality(report, row)[0]}
    speedups = {name: speedup for name, speedup in lossless.items() if (speedup - 1).get_sign(count) > 0}
    if not speedups:
        return f"With {format_case_count(report.cases)}, no set-up is shown to be both faster than stock and as good."
    fastest = max(speedups.values(), key=lambda speedup: speedup.value)
    tied = {name: speedup.value for name, speedup in speedups.items() if not (fastest - speedup).get_sign(count)}
    tie_note = " Their speeds are within each other's error." * (len(tied) > 1)
    return f"Use {' or '.join(tied)}: {min(tied.values()):.1f}x faster, with no loss by these measures.{tie_note}"


def _compare_rows(report: Report, first: Row, second: Row) -> str:
    difference = first.metrics["excess_distance"] - second.metrics["excess_distance"]
    closer = {-1: f"{first.name}.", 1: f"{second.name}."}.get(difference.get_sign(len(report.cases)))
    answer = closer or _describe_inconclusive(report.cases, difference)
    return f"Closer to stock's look, of {first.name} and {second.name}: {answer}"


def create_advice(report: Report) -> Advice:
    rows_by_speed = sorted(report.rows[1:], key=lambda row: -row.metrics["speedup"].value)
    pairs = pairwise(rows_by_speed if report.baseline_distances else ())
    return Advice(
        _recommend_setup(report),
        [*(_summarize_row(report, row) for row in report.rows[1:]), *report.notes],
        [_compare_rows(report, *sorted(pair, key=report.rows.index)) for pair in pairs],
    )
