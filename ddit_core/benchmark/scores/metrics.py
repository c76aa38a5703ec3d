"""Metrics between single clips and between sets. Frames are uint8 [frames, height, width, 3]."""

import math
from collections.abc import Iterable
from itertools import cycle

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...utils.errors import import_optional
from ..estimate import Estimate

MAX_FRAME_COUNT = 5  # scored per clip, to limit the scoring time
MAX_PSNR = 100.0  # for equal images, since JSON has no infinity
SSIM_WINDOW_SIZE = 11  # as in the SSIM paper


def select_frames(frames: Tensor) -> Tensor:
    """Return at most MAX_FRAME_COUNT evenly spaced `frames`, as [frames, 3, height, width] from 0 to 1."""
    indices = torch.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAME_COUNT)).round().long()
    return frames[indices].movedim(-1, 1) / 255


def _compute_gradient_rms(x: Tensor) -> float:
    return float((x.diff(dim=-1).square().mean() + x.diff(dim=-2).square().mean()).sqrt()) + 1e-9


def _compute_frame_change(frames: Tensor) -> float:
    return float(frames.short().diff(dim=0).abs_().mean(dtype=torch.float32)) + 1e-9


def mse_to_psnr(mse: float) -> float:
    """Return the PSNR in dB, for values from 0 to 1."""
    return min(MAX_PSNR, -10 * math.log10(mse)) if mse else MAX_PSNR


def compute_psnr(frames: Tensor, baseline: Tensor) -> float:
    return mse_to_psnr(float((select_frames(frames) - select_frames(baseline)).square().mean()))


def compare_frames(frames: Tensor, baseline: Tensor) -> dict[str, float]:
    """Return the metrics of `frames` against `baseline`, by their keys in report.json."""
    x, y = select_frames(frames), select_frames(baseline)
    scores = {
        "psnr": compute_psnr(frames, baseline),
        "ssim": float(import_optional("kornia").metrics.ssim(x, y, SSIM_WINDOW_SIZE).mean()),
        "sharpness": _compute_gradient_rms(x) / _compute_gradient_rms(y),
    }
    if len(frames) > 1:
        scores["frame_change"] = _compute_frame_change(frames) / _compute_frame_change(baseline)
    return scores


class Moments:
    """Per jackknife group, the sum of [1, f] [1, f]^T over feature vectors f. Image i is in group i % `group_count`."""

    def __init__(self, feature_sets: Iterable[Tensor] = (), group_count: int = 1) -> None:
        self.group_indices, self.sums = cycle(range(group_count)), dict[int, Tensor]()
        for features in feature_sets:
            self.add_features(features)

    def add_features(self, features: Tensor) -> None:
        """Add one image's `features` [patches, features]."""
        group, features = next(self.group_indices), pad(features.double(), (1, 0), value=1)
        self.sums[group] = features.T @ features + self.sums.get(group, 0)

    def fit_gaussian(self, excluded_group: int | None) -> tuple[Tensor, Tensor]:
        """Return the mean and the covariance of the features outside `excluded_group`."""
        total = torch.stack([sums for group, sums in self.sums.items() if group != excluded_group]).sum(0)
        count, mean = total[0, 0], total[0, 1:] / total[0, 0]
        return mean, (total[1:, 1:] - count * mean.outer(mean)) / (count - 1)


def compute_frechet_distance(first: Moments, second: Moments, excluded_group: int | None = None) -> float:
    (mean_1, covariance_1), (mean_2, covariance_2) = (item.fit_gaussian(excluded_group) for item in (first, second))
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance_1)
    root = eigenvectors * eigenvalues.clamp(min=0).sqrt()
    cross_trace = torch.linalg.eigvalsh(root.T @ covariance_2 @ root).clamp(min=0).sqrt().sum()
    return float((mean_1 - mean_2).square().sum() + covariance_1.trace() + covariance_2.trace() - 2 * cross_trace)


def estimate_distance(first: Moments, second: Moments) -> Estimate:
    """Return the Fréchet distance, with a jackknife error if `first` and `second` have several groups."""
    replicates = [compute_frechet_distance(first, second, group) for group in first.sums if len(first.sums) > 1]
    return Estimate.from_jackknife(compute_frechet_distance(first, second), replicates)
