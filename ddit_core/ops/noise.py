"""Noise that a sampler adds between steps: detecting it, and merging it over longer steps."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

MAX_PROBE_COUNT, MIN_PROBE_COUNT = 4096, 256  # latent values; the minimum is well above MAX_BASIS_SIZE
MAX_BASIS_SIZE = 32  # vectors: enough for a step of eight model calls
RESIDUAL_TOLERANCE = 1e-3  # relative to the norm of x; above float32 rounding

type NoiseSampler = Callable[[Tensor, Tensor], Tensor]  # sigma and sigma_next to noise, as in k-diffusion


class NoiseDetector:
    """A deterministic sampler's x is a linear combination of its earlier inputs and predictions."""

    def __init__(self, latent: Tensor, denoise_mask: Tensor | None) -> None:
        """`denoise_mask` is a boolean tensor like `latent`. Where it is false, ComfyUI mixes the init latent in."""
        if denoise_mask is None:
            self.indices = torch.arange(0, latent.numel(), latent.numel() // MAX_PROBE_COUNT + 1, device=latent.device)
        else:
            indices = denoise_mask.flatten().nonzero()[:, 0]
            self.indices = indices[:: len(indices) // MAX_PROBE_COUNT + 1].clone()
        self.basis: deque[Tensor] = deque(maxlen=MAX_BASIS_SIZE)

    def _read_probes(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[self.indices].cpu().double().nan_to_num()

    def extend_basis(self, tensors: Iterable[Tensor]) -> None:
        self.basis.extend(map(self._read_probes, tensors))

    def detect_noise(self, x: Tensor) -> bool:
        """Return whether `x` lies outside the span of the basis, or has too few values to tell."""
        if not self.basis:
            return False
        if len(self.indices) < MIN_PROBE_COUNT:
            return True
        basis, probes = torch.linalg.qr(torch.stack(list(self.basis), 1)).Q, self._read_probes(x)
        return bool((probes - basis @ (basis.T @ probes)).norm() > RESIDUAL_TOLERANCE * probes.norm())


def merge_noise_draws(noise_sampler: NoiseSampler, sigmas: Sequence[float], draws_per_step: int) -> NoiseSampler:
    """Return a noise sampler for steps that span several of `sigmas`.

    It sums the draws that `noise_sampler` would make on the spanned steps, so that the image stays near the baseline's.
    Each draw is weighted by the growth of the signal-to-noise ratio over its step.
    """
    positions = np.arange((len(sigmas) - 2) * draws_per_step + 1) / draws_per_step
    draw_sigmas = np.interp(positions, range(len(sigmas)), sigmas)
    snr_growth, draw_count = np.diff(((1 - draw_sigmas) / draw_sigmas) ** 2), 0

    def sample_noise(sigma: Tensor, sigma_next: Tensor) -> Tensor:
        nonlocal draw_count
        first, last = (int(np.abs(draw_sigmas - float(end)).argmin()) for end in (sigma, sigma_next))
        start = draw_count or first  # some samplers draw nothing on their first steps
        draw_count = max(start + 1, last)
        noise = noise_sampler(sigma, sigma_next)
        for index in range(start + 1, min(draw_count, len(snr_growth))):
            fraction = float(snr_growth[index] / snr_growth[start : index + 1].sum())
            noise = noise * (1 - fraction) ** 0.5 + noise_sampler(sigma, sigma_next) * fraction**0.5
        return noise

    return sample_noise
