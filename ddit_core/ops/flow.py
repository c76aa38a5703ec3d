"""Rectified-flow arithmetic on sigmas, where x = (1 - sigma) * denoised + sigma * noise."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise


class SolverOrder(Enum):
    FIRST = auto()
    SECOND = auto()  # in velocity and sigma, as heun
    SECOND_LOG_SIGMA = auto()  # in denoised and log(sigma), as res_multistep


def shift_sigma(sigma: float, shift: float) -> float:
    """Return `sigma` under the time shift `shift`, as ComfyUI's time_snr_shift. A shift of 1 / `shift` inverts it."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def compute_velocity_sigmas(sigmas: Sequence[float], order: SolverOrder) -> list[float]:
    """Return, per step, the sigma whose velocity makes an Euler step equal a solver of `order`, if velocity is linear.

    Every solver takes its last step, to sigma 0, as an Euler step.
    """
    velocity_sigmas, offset = [], 0.0
    for index, (sigma, sigma_next) in enumerate(pairwise(sigmas)):
        if order is SolverOrder.SECOND and sigma_next > 0:
            offset = (sigma - sigma_next) / 2
        elif order is SolverOrder.SECOND_LOG_SIGMA and sigma_next > 0 and index:
            sigma_previous = sigmas[index - 1]
            weight = (math.log(sigma / sigma_next) - 1 + sigma_next / sigma) / math.log(sigma_previous / sigma)
            offset = weight * (sigma_previous - sigma) * (sigma + offset) / (sigma - sigma_next)
        else:
            offset = 0.0
        velocity_sigmas.append(sigma - offset)
    return velocity_sigmas
