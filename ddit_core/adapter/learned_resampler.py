"""Inference for the learned resampler of adapters from release 0.3.0. The trainer creates none.

It replaces both directions of a 2p step, so each prediction is already a valid full-resolution latent.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pixel_unshuffle

from ..ops.resampler import DCTResampler
from ..ops.resize import build_dct_matrix, resize_latent
from ..ops.shapes import UPSCALE_FACTOR
from ..planning.types import UnsupportedStepError
from .latent_upscaler import LatentUpscaler, apply_convolution, flatten_frames, unflatten_frames

KERNEL_SIZE = 7  # fixed by the stored files
MAX_NORM_RATIO = 1.5  # of the upscaler's output to its input: about 1, and in the hundreds when it diverges
MAX_CFG_RATIO = 2  # over the training CFG; it diverged at 7 after a training at 3
HIGH_FREQUENCY_GAIN = 0.5  # at 0, mini-FLUX images had 0.86 of the baseline's sharpness


class LearnedResamplerLayers(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        packed_channels = channels * UPSCALE_FACTOR**2
        self.downscale_kernel = nn.Parameter(torch.zeros(channels, packed_channels, KERNEL_SIZE, KERNEL_SIZE))
        self.latent_upscaler = LatentUpscaler(channels, width)
        self.skip = nn.Conv2d(packed_channels + channels + 1, width, 3)  # reads x, the model's input and sigma


def _pack_frames(latent: Tensor) -> Tensor:
    return pixel_unshuffle(flatten_frames(latent), UPSCALE_FACTOR)


@dataclass(frozen=True)
class LearnedResampler(DCTResampler):
    layers: LearnedResamplerLayers = field(kw_only=True)

    def downscale_input(self, x: Tensor, sigma: Tensor) -> Tensor:
        packed = _pack_frames(resize_latent(x, self.tiled_shape, build_dct_matrix))
        frames = conv2d(packed, self.layers.downscale_kernel.to(packed), padding=KERNEL_SIZE // 2)
        return self.compute_gain(sigma) * unflatten_frames(frames, x)

    def upscale_denoised(self, x: Tensor, sigma: Tensor, model_input: Tensor, denoised: Tensor) -> Tensor:
        inputs = map(flatten_frames, [(1 - sigma) * model_input, sigma.expand_as(model_input[:, :1])])
        skip_input = apply_convolution(
            self.layers.skip, torch.cat([_pack_frames(self.tile_input(x, sigma)), *inputs], 1)
        )
        upscaled = self.layers.latent_upscaler.upscale_frames(flatten_frames(denoised), skip_input)
        if not (norm_ratio := float(upscaled.norm(dim=1).max() / denoised.norm(dim=1).max())) <= MAX_NORM_RATIO:
            raise UnsupportedStepError(
                f"the adapter's upscaler diverged: output norm / input norm is {norm_ratio:.1f}, above {MAX_NORM_RATIO}"
            )
        return resize_latent(unflatten_frames(upscaled, x), self.shape)


def compute_high_frequency_residual(denoised: Tensor, resampler: DCTResampler) -> Tensor:
    """Return the part of `denoised`'s high frequencies to add at the switch.

    x holds a mean of the predictions so far, in which detail appeared late. Full-resolution steps make up for that by
    aligning detail with the high-frequency noise, which low-resolution steps cannot see.
    """
    low_frequencies = resize_latent(resize_latent(denoised, resampler.low_resolution_shape), resampler.shape)
    return HIGH_FREQUENCY_GAIN * (denoised - low_frequencies)
