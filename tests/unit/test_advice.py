"""The advice reports only significant differences."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from ddit_core.benchmark.advice import create_advice
from ddit_core.benchmark.estimate import Estimate
from ddit_core.benchmark.report import Report, Row
from ddit_core.benchmark.settings import Case, CompareSettings

DEVIATIONS = np.array([1, -1, 0.5, -0.5])


def estimate_mean(values):
    return Estimate.from_ratio(list(values), [1] * len(values))


def build_row(name, speed, excess, psnr=20, excess_noise=1.0, speed_noise=0.01):
    metrics = {"speedup": estimate_mean(speed + speed_noise * DEVIATIONS), "psnr": estimate_mean(psnr + DEVIATIONS)}
    return Row(name, name, metrics | {"excess_distance": estimate_mean(excess + excess_noise * DEVIATIONS)}, {}, {})


def build_advice(*rows, prompts="abcd"):
    cases = [Case(prompt, seed) for seed, prompt in enumerate(prompts)]
    return create_advice(
        Report("", CompareSettings(), cases, [build_row("stock", 1, 0), *rows], {"excess_distance": 100})
    )


@pytest.mark.parametrize("seed", range(20))
def test_sign_matches_t_test(seed):
    values = np.random.default_rng(seed).normal(0.8, 1, 3 + seed % 9)
    t_test = ttest_1samp(values, 0)
    assert estimate_mean(values).get_sign(len(values)) == np.sign(t_test.statistic) * (t_test.pvalue < 0.05)


def test_sample_size_is_smallest_significant_count():
    size = Estimate(5, 5).find_sample_size(4)
    assert Estimate(5, 10 / size**0.5).get_sign(size) and not Estimate(5, 10 / (size - 1) ** 0.5).get_sign(size - 1)
    assert Estimate(0.01, 5).find_sample_size(4) is None


def test_recommends_fastest_setup_with_significant_quality():
    advice = build_advice(
        build_row("safe", 2, 0, 40),
        build_row("good", 5, 3),
        build_row("unknown", 7, 20, excess_noise=30),
        build_row("bad", 9, 40),
    )
    assert advice.recommendation.startswith("Use good: 5.0x faster")
    assert [summary.split("Quality: ")[1] for summary in advice.summaries] == [
        "nearly stock's own image.",
        "as good as stock, though the image may change.",
        "cannot tell with 4 prompts. It would take about 10.",
        "further from stock's look than another seed.",
    ]


def test_insignificant_differences_are_not_ranked():
    advice = build_advice(
        build_row("one", 5, 2, excess_noise=2, speed_noise=1),
        build_row("other", 5.2, 3, excess_noise=-2, speed_noise=-1),
        prompts="aabb",
    )
    assert advice.recommendation.startswith("Use one or other: ")
    assert "of one and other: cannot tell with 4 images. It would take about " in advice.comparisons[0]
    assert (
        build_advice(build_row("one", 5, 2), build_row("other", 6, 3)).comparisons[0].endswith("of one and other: one.")
    )


def test_insignificant_speedup_is_not_recommended():
    advice = build_advice(build_row("same", 1.1, 0, 40, speed_noise=0.5))
    assert "no set-up is shown" in advice.recommendation and "within the error" in advice.summaries[0]
