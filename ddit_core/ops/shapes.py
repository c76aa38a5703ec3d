"""Patch scales and latent shapes. A patch scale is a multiple of the model's patch size p."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

type Shape = tuple[int, int]  # height and width

BASE_PATCH_SCALE = 1  # full resolution
LARGE_PATCH_SCALES = (4, 2)
PATCH_SCALES = (*LARGE_PATCH_SCALES, BASE_PATCH_SCALE)
UPSCALE_FACTOR = 2  # the patch scale from which the VAE or a latent upscaler leads to full resolution
PATCH_SCALE_NAMES = {"4p": "extra-large patches", "2p": "large patches", "p": "full detail"}  # as on the screen


@dataclass(frozen=True)
class LatentLayout:
    """How a sampler's x is arranged: [batch, channels, (frames,) height, width], or packed as [batch, 1, values]."""

    shape: Shape
    frame_count: int = 1
    stream_lengths: tuple[int, ...] = ()  # if packed: the number of values in each stream, such as video and audio
    video_shape: tuple[int, ...] = ()  # if packed and the first stream can be downscaled: its shape per batch item

    def get_spatial_view(self, x: Any) -> Any:
        """Return a view of the part of the tensor `x` that has a height and a width."""
        return x[:, 0, : self.stream_lengths[0]].unflatten(1, self.video_shape) if self.video_shape else x


def format_patch_scale(patch_scale: int) -> str:
    """Return "p", "2p" or "4p"."""
    return "p" if patch_scale == BASE_PATCH_SCALE else f"{patch_scale}p"


@lru_cache(maxsize=64)
def downscale_shape(shape: Shape, patch_scale: int, patch_size: int, padded: bool = False) -> Shape:
    """Return the shape that has as many tokens at `patch_size` as `shape` has at `patch_scale` times that size.

    A side is rounded to the nearest whole patch, or up if `padded`.
    """
    if patch_scale == BASE_PATCH_SCALE:
        return shape
    if padded:
        row_count, column_count = get_token_grid(shape, patch_scale * patch_size)
        return row_count * patch_size, column_count * patch_size
    height, width = (min(side, patch_size * max(1, int(side / (patch_scale * patch_size) + 0.5))) for side in shape)
    return height, width


@lru_cache(maxsize=64)
def compute_side_ratio(shape: Shape, downscaled_shape: Shape) -> float:
    """Return the geometric mean of the ratios between the sides of `shape` and `downscaled_shape`."""
    return math.sqrt(math.prod(shape) / math.prod(downscaled_shape))


@lru_cache(maxsize=64)
def get_token_grid(shape: Shape, patch_size: int) -> Shape:
    """Return the numbers of token rows and columns in `shape`, padded to whole patches of `patch_size`."""
    return -(-shape[0] // patch_size), -(-shape[1] // patch_size)
