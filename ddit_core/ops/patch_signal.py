"""The DDiT paper's signal: the standard deviation, within each patch, of a finite difference of the trajectory."""

from dataclasses import dataclass, field

import torch
from einops import rearrange, reduce
from torch import Tensor

from .resize import get_spatial_shape, unpack_pixels
from .shapes import PATCH_SCALES

type Signal = dict[int, float]  # by patch scale


def _split_patches(x: Tensor, side: int) -> Tensor:
    """Return `x` as [batch, channels and frames, rows, columns, positions], without incomplete patches."""
    height, width = get_spatial_shape(x)
    p, q = min(side, height), min(side, width)
    cropped = x[..., : height - height % p, : width - width % q]
    return rearrange(cropped, "b c ... (h p) (w q) -> b (c ...) h w (p q)", p=p, q=q)


def compute_patch_deviation(x: Tensor, side: int) -> Tensor:
    """Return the standard deviation of `x` within each patch of `side` cells, per channel."""
    patches = _split_patches(x, side)
    return (patches - patches.mean(-1, keepdim=True)).square_().mean(-1).sqrt()  # several times faster than std()


def _compute_quantile(values: Tensor, quantile: float) -> Tensor:
    """Return `quantile` of the finite `values`. torch.nanquantile needs float64, which MPS lacks, and small inputs."""
    rank = quantile * (values.isfinite().sum(0, keepdim=True) - 1).clamp(min=0)
    ordered = values.sort().values  # NaN sorts last
    return torch.lerp(ordered[rank.long()], ordered[rank.ceil().long()], rank.frac())[0]


@dataclass
class SignalMonitor:
    """Measures the signal of one batch item."""

    patch_size: int
    pack_size: int
    quantile: float | None  # of the patches; None takes their mean
    mask: Tensor | None  # only the patches that it touches count
    signal: Signal | None = None  # the latest
    heatmaps: dict[int, Tensor] = field(default_factory=dict)  # sums of the 2p deviation, by the steps' patch scale

    def measure_signal(self, difference: Tensor | None, step_patch_scale: int) -> None:
        """Set `signal` from `difference`, or to None if that is None or has no spatial axes."""
        self.signal = None
        if difference is None or difference.ndim < 4:
            return
        difference, side = unpack_pixels(difference, self.pack_size), self.patch_size * self.pack_size
        mask = None if self.mask is None else unpack_pixels(self.mask, self.pack_size)
        values, deviations = [], {}
        for scale in PATCH_SCALES:
            deviation = compute_patch_deviation(difference, scale * side)
            if mask is not None:
                deviation = deviation.masked_fill(_split_patches(mask, scale * side).amax(-1) <= 0, torch.nan)
            deviations[scale], flat = deviation, deviation.flatten()
            values.append(flat.nanmean() if self.quantile is None else _compute_quantile(flat, self.quantile))
        self.signal = dict(zip(PATCH_SCALES, torch.stack(values).nan_to_num().tolist(), strict=True))
        heatmap = reduce(deviations[2][0].nan_to_num(), "c h w -> h w", "mean")
        self.heatmaps[step_patch_scale] = self.heatmaps.get(step_patch_scale, 0) + heatmap
