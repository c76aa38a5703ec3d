"""Upscaling a low-resolution prediction at a late switch.

The latent of a half-size image is not the low-frequency band of the full-size latent, so a DCT upscale doubles each
edge. The VAE or a trained latent upscaler avoids that, and lets low-resolution steps run down to a lower sigma.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

from .resampler import DCTResampler
from .resize import resize_latent
from .shapes import UPSCALE_FACTOR, Shape

SHARPEN_AMOUNT = 0.4  # restores the baseline's sharpness on mini-FLUX
UNCHANGED_MSE = 0.06  # between latents of variance 1; tuned on mini-edit. A higher one keeps old detail inside an edit.
WRAP_MARGIN = 4  # low-resolution latent cells on each tiled edge: it covers most of a VAE's receptive field

type UpscaleFunction = Callable[[Tensor, Shape], Tensor]


def resize_frames(frames: Tensor, shape: Shape) -> Tensor:
    """Return `frames` [frames, height, width, channels] at `shape`: sharpened if larger, antialiased if smaller."""
    is_upscale = shape[0] >= frames.shape[1] and shape[1] >= frames.shape[2]
    resized = frames.new_empty(len(frames), *shape, frames.shape[-1])
    for source, target in zip(frames.movedim(-1, 1), resized.movedim(-1, 1), strict=True):
        frame = source.float()
        if is_upscale:
            frame = frame.lerp(
                avg_pool2d(avg_pool2d(pad(frame, (1, 1, 1, 1), "replicate"), 2, 1), 2, 1), -SHARPEN_AMOUNT
            )
        target.copy_(interpolate(frame[None], shape, mode="bicubic", antialias=not is_upscale)[0].clamp_(0, 1))
    return resized


def upscale_with_wraparound(
    upscale: UpscaleFunction, latent: Tensor, shape: Shape, tiling: tuple[bool, bool]
) -> Tensor:
    """Return `upscale(latent, shape)`, with the edges wrapped around on the (y, x) axes that `tiling` marks."""
    margins = [WRAP_MARGIN * is_tiled for is_tiled in tiling]
    for axis, margin in zip((-2, -1), margins, strict=True):
        size = latent.shape[axis]
        latent = latent.index_select(axis, torch.arange(-margin, size + margin, device=latent.device) % size)
    top, left = (UPSCALE_FACTOR * margin for margin in margins)
    upscaled = upscale(latent, (shape[0] + 2 * top, shape[1] + 2 * left))
    return upscaled[..., top : top + shape[0], left : left + shape[1]]


def compute_upscale_residual(
    denoised: Tensor, resampler: DCTResampler, upscale: UpscaleFunction, conditions: Iterable[tuple[Tensor, Tensor]]
) -> Tensor:
    """Return upscale(z) - dct_upscale(z), where z is `denoised` downscaled to the low-resolution shape.

    `conditions` pairs each condition latent of that shape with its low-resolution encoding. Where z still equals that
    encoding, the condition's full-resolution detail replaces the upscaler's.
    """
    shape, pack_size = resampler.shape, resampler.pack_size
    low_resolution = resize_latent(denoised, resampler.low_resolution_shape, pack_size=pack_size)
    upscaled = upscale(low_resolution, shape)
    for condition, downscaled_condition in conditions:
        change = low_resolution - downscaled_condition
        restored = condition + resize_latent(change, shape, pack_size=pack_size)
        upscaled = upscaled.lerp(restored, _compute_unchanged_mask(change, shape))
    return upscaled - resize_latent(low_resolution, shape, pack_size=pack_size)


def _compute_unchanged_mask(change: Tensor, shape: Shape) -> Tensor:
    """Return a mask at `shape`: 1 where the 3 x 3 mean square of `change` is under UNCHANGED_MSE, 0 from twice that."""
    error = change.square().mean(1, keepdim=True)
    local_error = avg_pool2d(error.flatten(0, -3)[:, None], 3, 1, 1, count_include_pad=False)
    mask = interpolate((2 - local_error / UNCHANGED_MSE).clamp(0, 1), shape, mode="bilinear")
    return mask.view(*error.shape[:-2], *shape)
