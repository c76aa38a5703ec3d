"""Resamplers map a noisy latent to low resolution, and the model's prediction back to full resolution."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from .resize import Kernel, build_dct_matrix, build_low_pass_matrix, resize_latent
from .shapes import Shape, compute_side_ratio, downscale_shape, get_token_grid


@dataclass(frozen=True)
class DCTResampler:
    """The resampler of `built-in` and of the `matched` adapter form. Each `sigma` broadcasts over `x`.

    Cropping the spectrum by a ratio r amplifies the signal r times and leaves the noise unchanged. Multiplied by
    `compute_gain`, the result is a valid latent at `shift_sigma(sigma)`. The sampler's velocity (x - denoised) / sigma
    then carries the high-frequency noise that the model has not seen.
    """

    shape: Shape  # at full resolution
    patch_scale: int
    patch_size: int = 2
    pack_size: int = 1

    @property
    def low_resolution_shape(self) -> Shape:
        return downscale_shape(self.shape, self.patch_scale, self.patch_size)

    @property
    def side_ratio(self) -> float:
        return compute_side_ratio(self.shape, self.low_resolution_shape)

    @property
    def tiled_shape(self) -> Shape:
        """The shape that the large patches tile exactly."""
        row_count, column_count = get_token_grid(self.low_resolution_shape, self.patch_size)
        return row_count * self.patch_scale * self.patch_size, column_count * self.patch_scale * self.patch_size

    @property
    def position_stride(self) -> int:
        """The distance between the positions of neighboring low-resolution tokens."""
        return 1

    def compute_gain(self, sigma: Tensor) -> Tensor:
        """Return the factor that makes the weights of signal and noise sum to 1 at low resolution."""
        return 1 / (self.side_ratio - (self.side_ratio - 1) * sigma)

    def shift_sigma(self, sigma: Tensor) -> Tensor:
        """Return the noise level of the low-resolution latent, for a full-resolution latent at `sigma`."""
        return self.compute_gain(sigma) * sigma

    def downscale_input(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return the model's low-resolution input for `x`."""
        return self.compute_gain(sigma) * resize_latent(x, self.low_resolution_shape, build_dct_matrix, self.pack_size)

    def upscale_denoised(self, x: Tensor, sigma: Tensor, model_input: Tensor, denoised: Tensor) -> Tensor:
        """Return the prediction for `x`, from the model's prediction `denoised` for `model_input`."""
        return resize_latent(denoised, self.shape, build_low_pass_matrix, self.pack_size)

    def tile_input(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Return `x` at `tiled_shape`, for an adapter's embedding. It fades out as `sigma` approaches 1."""
        return (1 - sigma) * resize_latent(x, self.tiled_shape, build_dct_matrix)

    def untile_velocity(self, velocity: Tensor) -> Tensor:
        """Return `velocity`, which has `tiled_shape`, at `shape`."""
        return resize_latent(velocity, self.shape, build_dct_matrix)


def _build_padding_matrix(source: int, target: int) -> np.ndarray:
    return np.eye(source)[np.arange(target).clip(max=source - 1)]


@cache
def _get_patch_kernel(patch_size: int, patch_scale: int, inverse: bool) -> Kernel:
    """Return the kernel that upscales each patch bilinearly, or its pseudo-inverse. The last cell pads the input."""
    block = interpolate(torch.eye(patch_size)[None], patch_size * patch_scale, mode="linear")[0].T.numpy()
    block = np.linalg.pinv(block) if inverse else block

    def build_matrix(source: int, target: int) -> np.ndarray:
        patch_count = -(-source // block.shape[1])
        padding = _build_padding_matrix(source, patch_count * block.shape[1])
        return (np.kron(np.eye(patch_count), block) @ padding)[:target]

    return build_matrix


class PaperResampler(DCTResampler):
    """The DDiT paper's initialization: no noise matching, and positions at the centers of the large patches.

    The paper multiplies the embedding by the pseudo-inverse of bilinear resizing, and the de-embedding by that
    resizing. Applying both to the latent is equivalent, and reads no weight, which may be quantized or offloaded.
    """

    @property
    def low_resolution_shape(self) -> Shape:
        return downscale_shape(self.shape, self.patch_scale, self.patch_size, padded=True)

    @property
    def position_stride(self) -> int:
        return self.patch_scale

    def compute_gain(self, sigma: Tensor) -> Tensor:
        return torch.ones_like(sigma)

    def downscale_input(self, x: Tensor, sigma: Tensor) -> Tensor:
        return resize_latent(x, self.low_resolution_shape, _get_patch_kernel(self.patch_size, self.patch_scale, True))

    def upscale_denoised(self, x: Tensor, sigma: Tensor, model_input: Tensor, denoised: Tensor) -> Tensor:
        kernel = _get_patch_kernel(self.patch_size, self.patch_scale, False)
        return x - self.untile_velocity(resize_latent(model_input - denoised, self.tiled_shape, kernel))

    def tile_input(self, x: Tensor, sigma: Tensor) -> Tensor:
        return resize_latent(x, self.tiled_shape, _build_padding_matrix)

    def untile_velocity(self, velocity: Tensor) -> Tensor:
        return velocity[..., : self.shape[0], : self.shape[1]]


RESAMPLERS = {"matched": DCTResampler, "paper": PaperResampler}  # by adapter form
