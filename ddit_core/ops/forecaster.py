"""Extrapolates the velocity (x - denoised) / sigma of one batch item between model evaluations."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

PURE_NOISE_SIGMA = 0.9995  # above it the velocity lies off its curve, and a slope from there overshoots
# Both weights were tuned on mini-FLUX: for a slope that contradicts the previous one, and for a first slope.
MIN_SLOPE_WEIGHT, FIRST_SLOPE_WEIGHT = 0.35, 0.5


def compute_cosine(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine similarity of two vectors. torch's own function allocates three temporaries of their size."""
    return first.dot(second) / (first.norm() * second.norm()).clamp(min=1e-16)


class VelocityForecaster:
    """Keeps the last three velocities, and extrapolates them linearly in sigma.

    A velocity has the shape [predictions, *x.shape]: the guided prediction, then any that a CFG++ sampler reads.
    `stream_lengths` splits a packed latent into streams, such as video and audio, which are weighted separately.
    """

    def __init__(self, stream_lengths: Sequence[int] = ()) -> None:
        self.stream_lengths = list(stream_lengths)
        self.history: deque[tuple[float, Tensor]] = deque(maxlen=3)  # sigma and velocity
        self.slope_weight: Tensor | float = 1.0

    def add_velocity(self, sigma: float, velocity: Tensor) -> None:
        """Append the evaluated `velocity` at `sigma` to the history, and update `slope_weight`."""
        history = self.history
        while history and history[-1][0] - sigma < 1e-6:  # a higher-order sampler may return to an earlier sigma
            history.pop()
        while len(history) > 1 and history[0][0] > PURE_NOISE_SIGMA:
            history.popleft()
        history.append((sigma, velocity))
        first_weight = FIRST_SLOPE_WEIGHT * (history[0][0] <= PURE_NOISE_SIGMA)
        self.slope_weight = self._compute_slope_weight() if len(history) == 3 else first_weight

    def _split_streams(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.flatten().split(self.stream_lengths or tensor.numel())

    def _compute_slope_weight(self) -> Tensor:
        """Return a weight that grows with the last two slopes' cosine. Strong guidance makes the velocity oscillate."""
        first, second, third = (velocity[0] for _, velocity in self.history)
        slopes = zip(self._split_streams(second - first), self._split_streams(third - second), strict=True)
        cosines = [compute_cosine(earlier, later).clamp(min=0) for earlier, later in slopes]
        if self.stream_lengths:
            cosines = [torch.cat(list(map(Tensor.expand, cosines, self.stream_lengths)))]
        return MIN_SLOPE_WEIGHT + (1 - MIN_SLOPE_WEIGHT) * cosines[0]

    def predict_velocity(self, sigma: float, full_slope: bool = False) -> Tensor:
        """Return the velocity at `sigma` as a new tensor. `full_slope` ignores `slope_weight`."""
        last_sigma, last = self.history[-1]
        if len(self.history) == 1:
            return last.clone()
        previous_sigma, previous = self.history[-2]
        weight = 1.0 if full_slope else self.slope_weight
        return torch.lerp(last, previous, weight * (sigma - last_sigma) / (previous_sigma - last_sigma))

    def predict_denoised(self, x: Tensor, sigma: float) -> Tensor:
        """Return the predictions for `x` at `sigma`, with the shape [predictions, *x.shape]."""
        return self.predict_velocity(sigma).mul_(-sigma).add_(x)

    def compute_relative_error(self, error: Tensor, velocity: Tensor) -> float:
        """Return the L4 norm of `error` over the RMS of `velocity`, in the worst stream.

        The fourth power gives weight to a small region with a large error, such as an edit.
        """
        streams = zip(self._split_streams(error), self._split_streams(velocity), strict=True)
        ratios = [part.pow(4).mean() ** 0.25 / scale.square().mean().sqrt().clamp(min=1e-9) for part, scale in streams]
        return torch.stack(ratios).max().tolist()  # type: ignore[return-value]

    def compute_third_difference(self, get_step_size: Callable[[float], float]) -> Tensor | None:
        """Return x's third difference, up to its sign, over Euler steps of `get_step_size(sigma)`, or None."""
        if len(self.history) < 3:
            return None
        (a, u), (b, v), (c, w) = self.history
        return ((u[0] - v[0]) / (a - b) - (v[0] - w[0]) / (b - c)) * (2 * get_step_size(b) ** 3 / (a - c))
