"""A statistic with its standard error, and its significance."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from ..utils.prompts import MAX_PROMPT_COUNT

GROUP_COUNT = 16  # of the jackknife: each costs one more Fréchet distance. Image i is in group i % GROUP_COUNT.


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None = None  # the standard error
    replicates: tuple[float, ...] = ()  # the value without each jackknife group

    @staticmethod
    def from_jackknife(value: float, replicates: Sequence[float]) -> "Estimate":
        error = statistics.pstdev(replicates) * math.sqrt(len(replicates) - 1) if len(replicates) > 1 else None
        return Estimate(value, error, tuple(replicates))

    @staticmethod
    def from_mean(values: Sequence[float]) -> "Estimate":
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return Estimate(statistics.fmean(values), error)

    @staticmethod
    def from_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> "Estimate":
        """Return sum(`numerators`) / sum(`denominators`). Each has one value per image."""
        top, bottom, count = sum(numerators), sum(denominators), min(GROUP_COUNT, len(numerators))
        groups = [slice(index, None, count) for index in range(count) if count > 1]
        replicates = [(top - sum(numerators[group])) / (bottom - sum(denominators[group])) for group in groups]
        return Estimate.from_jackknife(top / bottom, replicates)

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        """The difference of two estimates is paired, so the variance from their common prompts and seeds cancels."""
        if not isinstance(other, Estimate):
            return Estimate(self.value - other, self.error)
        replicates = [a - b for a, b in zip(self.replicates, other.replicates, strict=True)]
        return Estimate.from_jackknife(self.value - other.value, replicates)

    def get_sign(self, image_count: int) -> int:
        """Return the sign of the value, or 0 if its 95% confidence interval from `image_count` images contains 0."""
        if self.error is None or abs(self.value) <= _get_critical_t(image_count) * self.error:
            return 0
        return 1 if self.value > 0 else -1

    def find_sample_size(self, image_count: int) -> int | None:
        """Return the smallest count above `image_count` that would make this value significant, if one is allowed."""
        deviation = math.inf if self.error is None else self.error * math.sqrt(image_count)
        counts = range(image_count + 1, MAX_PROMPT_COUNT + 1)
        return next((n for n in counts if abs(self.value) > _get_critical_t(n) * deviation / math.sqrt(n)), None)

    def format_value(self, decimals: int) -> str:
        return f"{self.value:z.{decimals}f}" + ("" if self.error is None else f" ± {self.error:.{decimals}f}")


def _get_critical_t(image_count: int) -> float:
    return float(stdtrit(min(image_count, GROUP_COUNT) - 1, 0.975))
