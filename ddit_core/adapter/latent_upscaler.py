"""A small convolutional network that is trained to imitate the upscale through the VAE."""

from itertools import pairwise

from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, pad, pixel_shuffle, silu

from ..ops.resize import resize_latent
from ..ops.shapes import UPSCALE_FACTOR, Shape

UPSCALER_WIDTH, BLOCK_COUNT = 96, 3  # about 0.6 million weights


def apply_convolution(layer: nn.Module, x: Tensor) -> Tensor:
    """Return the 3 x 3 `layer` applied to `x` with replicate padding, in the dtype and on the device of `x`."""
    assert isinstance(layer, nn.Conv2d) and layer.bias is not None
    return conv2d(pad(x, (1, 1, 1, 1), "replicate"), layer.weight.to(x), layer.bias.to(x))


def flatten_frames(latent: Tensor) -> Tensor:
    """Return `latent` [batch, channels, (frames,) height, width] as [batch * frames, channels, height, width]."""
    return rearrange(latent, "b c ... h w -> (b ...) c h w")


def unflatten_frames(frames: Tensor, latent: Tensor) -> Tensor:
    """Return `frames` with the batch and frame axes of `latent`."""
    return frames.unflatten(0, (len(latent), *latent.shape[2:-2])).movedim(-3, 1)


class LatentUpscaler(nn.Module):
    """Adds a residual, which is initially zero, to a bilinear upscale of each frame."""

    def __init__(self, channels: int, width: int = UPSCALER_WIDTH) -> None:
        super().__init__()
        widths = [channels, *[width] * (2 * BLOCK_COUNT + 1), channels * UPSCALE_FACTOR**2]
        self.layers = nn.ModuleList(nn.Conv2d(*features, 3) for features in pairwise(widths))
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def upscale_frames(self, frames: Tensor, skip_input: Tensor | float = 0) -> Tensor:
        """Return `frames` [frames, channels, height, width] at twice the size. `skip_input` joins the first layer."""
        input_layer, *block_layers, output_layer = self.layers
        hidden = apply_convolution(input_layer, frames) + skip_input
        for first, second in zip(block_layers[::2], block_layers[1::2], strict=True):
            hidden = hidden + apply_convolution(second, silu(apply_convolution(first, silu(hidden))))
        residual = pixel_shuffle(apply_convolution(output_layer, silu(hidden)), UPSCALE_FACTOR)
        return interpolate(frames, scale_factor=UPSCALE_FACTOR, mode="bilinear") + residual

    def forward(self, latent: Tensor, shape: Shape) -> Tensor:
        return resize_latent(unflatten_frames(self.upscale_frames(flatten_frames(latent.float())), latent), shape)
