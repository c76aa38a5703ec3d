"""Separable resizing of a tensor's last two axes, in float32."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import scipy.fft
import torch
from einops import rearrange
from torch import Tensor

from .shapes import Shape

type Kernel = Callable[[int, int], np.ndarray]  # a source and a target length to a [target, source] matrix


def build_dct_matrix(source: int, target: int) -> np.ndarray:
    """Return the kernel that keeps the frequencies common to both lengths. White noise keeps its variance."""
    return scipy.fft.idct(scipy.fft.dct(np.eye(source), axis=0, norm="ortho"), n=target, axis=0, norm="ortho")


def build_low_pass_matrix(source: int, target: int) -> np.ndarray:
    """Return the DCT kernel, scaled to preserve the mean. It is for latents without noise."""
    return build_dct_matrix(source, target) * math.sqrt(target / source)


def build_area_matrix(source: int, target: int) -> np.ndarray:
    """Return the kernel that averages over each target cell. It is for masks, which must not ring."""
    edges = np.linspace(0, source, target + 1)[:, None]
    return np.diff(np.clip(edges - np.arange(source), 0, 1), axis=0) * target / source


@lru_cache(maxsize=32)
def _get_matrix(kernel: Kernel, source: int, target: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # training reuses the matrices that sampling has cached
        return torch.from_numpy(kernel(source, target).astype(np.float32)).to(device)


def get_spatial_shape(x: Tensor) -> Shape:
    return x.shape[-2], x.shape[-1]


def unpack_pixels(x: Tensor, pack_size: int) -> Tensor:
    """Return `x` with each `pack_size` x `pack_size` block moved from the channels to the spatial axes."""
    return rearrange(x, "b (c p q) ... h w -> b c ... (h p) (w q)", p=pack_size, q=pack_size)


def resize_latent(x: Tensor, shape: Shape, kernel: Kernel = build_low_pass_matrix, pack_size: int = 1) -> Tensor:
    """Return `x` [batch, channels, ..., height, width] at `shape`. Its channels hold blocks of `pack_size` pixels."""
    if get_spatial_shape(x) == shape:
        return x.float()
    x = unpack_pixels(x.float(), pack_size)
    lengths = zip(get_spatial_shape(x), shape, strict=True)
    rows, columns = (_get_matrix(kernel, source, target * pack_size, x.device) for source, target in lengths)
    return rearrange(rows @ x @ columns.T, "b c ... (h p) (w q) -> b (c p q) ... h w", p=pack_size, q=pack_size)
