"""Test doubles for the VAEs of the tiny models, built on the mini VAE."""

import comfy.sd
import torch
from torch.nn.functional import avg_pool2d, interpolate, pixel_shuffle, pixel_unshuffle

from ddit_core.demo.models import FrameVAE, load_mini_weights
from ddit_core.models.base import get_model_family
from ddit_core.ops.resize import build_low_pass_matrix, resize_latent
from ddit_core.sampling.vae import resize_through_vae

from .graphs import compute_normalized_mse, generate_noise, load_mini

MINI_VAE = load_mini("mini-flux")[2]


class PackedVAE(comfy.sd.VAE):
    """The mini VAE, with FLUX.2's layout."""

    def __init__(self):
        super().__init__(load_mini_weights("mini-vae"))

    def encode(self, pixels):
        return pixel_unshuffle(super().encode(pixels).repeat(1, 2, 1, 1), 2)

    def decode(self, latent):
        return super().decode(pixel_shuffle(latent, 2)[:, :16])


class VideoVAE(FrameVAE):
    """Mini-Wan's VAE, changed to encode one latent frame per frame, which is what it decodes."""

    def __init__(self):
        super().__init__(load_mini_weights("mini-vae"))

    def encode(self, pixels):
        return super().encode(pixels.repeat_interleave(4, 0))


class VideoVAE16x(VideoVAE):
    """VideoVAE with a spatial downscale ratio of 16, and `channel_count` latent channels."""

    def __init__(self, channel_count):
        super().__init__()
        self.channel_count = channel_count

    def encode(self, pixels):
        downscaled = avg_pool2d(pixels.movedim(-1, 1), 2).movedim(1, -1)
        return super().encode(downscaled).repeat(1, 3, 1, 1, 1)[:, : self.channel_count]

    def decode(self, latent):
        return super().decode(latent[:, :16]).repeat_interleave(2, -2).repeat_interleave(2, -3)


class PreviewVAE(comfy.sd.VAE):
    """A linear VAE that inverts the preview factors of `latent_format`."""

    def __init__(self, latent_format):
        super().__init__(load_mini_weights("mini-vae"))
        self.latent_format, self.factors = latent_format, torch.tensor(latent_format.latent_rgb_factors)

    def encode(self, pixels):
        colors = avg_pool2d(pixels.movedim(-1, 1), 8).movedim(1, -1)
        return self.latent_format.process_out((colors @ self.factors.pinverse()).movedim(-1, 1))

    def decode(self, latent):
        return interpolate(self.latent_format.process_in(latent), scale_factor=8).movedim(1, -1) @ self.factors


def build_decoder_only_vae():
    weights = load_mini_weights("mini-vae")
    return comfy.sd.VAE({name: tensor * ("encoder" not in name) for name, tensor in weights.items()})


@torch.inference_mode()
def encode_test_pattern(shape, vae=MINI_VAE):
    """Return the latent of `shape` that `vae` gives for colored rectangles with sharp edges."""
    frame_count, (height, width) = shape[2] if len(shape) == 5 else 1, shape[-2:]
    ratio = 16 if isinstance(vae, PackedVAE | VideoVAE16x) else 8
    colors = generate_noise(1, 3, 5, 7).sigmoid().expand(frame_count, -1, -1, -1)
    return vae.encode(interpolate(colors, (ratio * height, ratio * width)).movedim(1, -1))


@torch.inference_mode()
def resize_with_vae(model, vae, latent, shape):
    return resize_through_vae(get_model_family(model), vae, latent, shape)


def assert_downscaled_by_vae(model_input, condition, model, vae=MINI_VAE):
    """Assert that `model_input` is the latent `condition` as `vae` downscales it, and that the DCT's result differs."""
    condition, shape = model.model.process_latent_in(condition), model_input.shape[-2:]
    expected = resize_with_vae(model, vae, condition, shape)
    dct_result = resize_latent(condition, shape, build_low_pass_matrix, 2 if isinstance(vae, PackedVAE) else 1)
    assert compute_normalized_mse(model_input, expected) < 1e-4
    assert compute_normalized_mse(dct_result, expected) > 0.01
