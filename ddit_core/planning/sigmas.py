"""A run's sigmas, and their progress from noise (0) to the finished image (1)."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from ..ops.flow import shift_sigma

REFERENCE_STEP_COUNT = 50  # the DDiT paper's
MAX_DISTILLED_STEPS = 11  # ComfyUI's templates sample distilled models in up to this many steps
MAX_SPACING_SHIFT = 3.2  # FLUX.1's at 1024 px. Spacing by a higher shift leaves too few evaluations for the last steps.


def compute_progress(sigma: float, shift: float) -> float:
    """Return the fraction of the `simple` schedule with time shift `shift` that lies above `sigma`."""
    return 1 - shift_sigma(sigma, 1 / shift)


def get_simple_sigmas(step_count: int, shift: float) -> list[float]:
    """Return the sigmas of ComfyUI's `simple` scheduler."""
    return [shift_sigma(1 - index / step_count, shift) for index in range(step_count + 1)]


def compute_reference_step_size(sigma: float, shift: float) -> float:
    """Return the step size at `sigma` of a `simple` schedule with REFERENCE_STEP_COUNT steps."""
    return (shift - (shift - 1) * sigma) ** 2 / shift / REFERENCE_STEP_COUNT


def compute_lowest_sigma(min_sigma: float, shift: float) -> float:
    """Return the lowest sigma at which a step that starts above `min_sigma` may end: one reference step below it."""
    return min_sigma - compute_reference_step_size(min_sigma, shift)


class SigmaSchedule:
    """`sigmas` are the user's, and `shift` is the model's time shift."""

    def __init__(self, sigmas: Sequence[float], shift: float) -> None:
        self.sigmas, self.shift, self.step_count = list(sigmas), shift, len(sigmas) - 1
        # Negated for bisect. Samplers perturb their sigmas, so each step starts 2% of a step early.
        self._step_starts = [-(lower + 0.02 * (upper - lower)) for upper, lower in pairwise(self.sigmas[:-1])]

    @property
    def is_valid(self) -> bool:
        is_decreasing = all(upper > lower for upper, lower in pairwise(self.sigmas))
        return self.step_count > 0 and is_decreasing and self.sigmas[0] <= 1.0001 and self.sigmas[-1] >= 0

    @property
    def starts_from_noise(self) -> bool:
        return self.get_progress(0) < 0.05

    @property
    def ends_at_zero(self) -> bool:
        return self.sigmas[-1] == 0

    @property
    def denoise_fraction(self) -> float:
        return self.get_progress(self.step_count) - self.get_progress(0)

    @property
    def may_be_distilled(self) -> bool:
        """Whether the steps are so few that the model may have been trained on these sigmas alone."""
        return self.step_count < (MAX_DISTILLED_STEPS + 0.5) * self.denoise_fraction

    def get_progress(self, index: int) -> float:
        return compute_progress(self.sigmas[index], self.shift)

    def get_spacing_progress(self, index: int) -> float:
        """Return the progress at step `index` by which evaluations are spaced, with the shift capped."""
        return compute_progress(self.sigmas[index], min(self.shift, MAX_SPACING_SHIFT))

    def find_step_index(self, sigma: float) -> int:
        return bisect_left(self._step_starts, -sigma)

    def is_near_step(self, sigma: float, index: int) -> bool:
        """Return whether `sigma` lies in step `index` or in the step before."""
        return self.sigmas[index + 1] - 1e-3 <= sigma <= self.sigmas[max(0, index - 1)] + 1e-3

    def count_steps_above(self, min_sigma: float) -> int:
        """Return the number of steps that start above `min_sigma` and end at most one reference step below it."""
        lowest_sigma = compute_lowest_sigma(min_sigma, self.shift)
        return sum(upper > min_sigma and lower >= lowest_sigma for upper, lower in pairwise(self.sigmas))
