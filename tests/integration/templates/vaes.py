"""VAE stubs with the compression ratios and latent shapes of the released VAEs."""

import math
from types import SimpleNamespace

import comfy.latent_formats
import comfy.model_patcher
import comfy.sd
import torch
from einops import rearrange
from torch.nn.functional import avg_pool3d, interpolate, pad

REAL_VAE_WEIGHT_COUNT = 50_000_000  # DDiT estimates a lower cost for a TAESD-sized VAE


class LinearAutoencoder(torch.nn.Module):
    """Decodes with the latent format's preview matrix, and encodes mean colors with its pseudoinverse."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.latent_format = getattr(comfy.latent_formats, config.latent_format_name)()
        self.register_buffer("rgb_factors", torch.tensor(self.latent_format.latent_rgb_factors))
        self.packing_ratio = math.isqrt(self.latent_format.latent_channels // len(self.rgb_factors))  # 2 for Flux2
        self.placeholder_weight = torch.nn.Parameter(torch.zeros(()).expand(REAL_VAE_WEIGHT_COUNT), False)
        self.per_channel_statistics = SimpleNamespace(normalize=torch.clone, un_normalize=torch.clone)  # for LTX
        self.decode_count = 0

    def count_frames(self, latent_frame_count):
        if self.config.latent_format_name == "MiniMaxH3Video":  # every fifth latent frame holds a single frame
            return sum(4 if index % 5 else 1 for index in range(latent_frame_count))
        return max(0, (latent_frame_count - 1) * (self.config.temporal_ratio or 1) + 1)

    def count_latent_frames(self, frame_count):
        return max(count for count in range(frame_count + 1) if self.count_frames(count) <= frame_count)

    def encode(self, pixels):
        pixels = pixels if self.config.temporal_ratio else pixels.unsqueeze(2)
        stride = self.config.spatial_ratio // self.packing_ratio
        colors = avg_pool3d(pixels[:, :3], (1, stride, stride))
        colors = interpolate(colors, (self.count_latent_frames(colors.shape[2]), *colors.shape[3:]))
        latent = colors.movedim(1, -1) @ torch.linalg.pinv(self.rgb_factors)
        latent = rearrange(latent, "b t (h p) (w q) c -> b (c p q) t h w", p=self.packing_ratio, q=self.packing_ratio)
        return self.latent_format.process_out(latent if self.config.temporal_ratio else latent.squeeze(2))

    def decode(self, latent):
        self.decode_count += 1
        latent = self.latent_format.process_in(latent)
        latent = latent if self.config.temporal_ratio else latent.unsqueeze(2)
        latent = rearrange(latent, "b (c p q) t h w -> b t (h p) (w q) c", p=self.packing_ratio, q=self.packing_ratio)
        colors = pad(latent @ self.rgb_factors, (0, self.config.image_channels - 3), value=1.0).movedim(-1, 1)
        frame_count, height, width = colors.shape[2:]
        stride = self.config.spatial_ratio // self.packing_ratio
        pixels = interpolate(colors.contiguous(), (self.count_frames(frame_count), height * stride, width * stride))
        return pixels if self.config.temporal_ratio else pixels.squeeze(2)


def build_image_vae(config):
    """Return ComfyUI's own VAE wrapper around a LinearAutoencoder, so cropping, padding and tiling are real."""
    vae = comfy.sd.VAE({})  # an empty state dict sets the defaults and no network
    network = vae.first_stage_model = LinearAutoencoder(config)
    vae.device = vae.output_device = torch.device("cpu")
    vae.vae_dtype = torch.float32
    vae.patcher = comfy.model_patcher.ModelPatcher(network, vae.device, vae.device)
    vae.latent_channels, vae.output_channels = network.latent_format.latent_channels, config.image_channels
    vae.pad_channel_value = 1.0
    vae.upscale_ratio = vae.downscale_ratio = ratio = config.spatial_ratio
    if config.temporal_ratio:
        vae.latent_dim = 3
        vae.upscale_ratio = network.count_frames, ratio, ratio
        vae.downscale_ratio = network.count_latent_frames, ratio, ratio
        vae.upscale_index_formula = vae.downscale_index_formula = config.temporal_ratio, ratio, ratio
    return vae


class AudioVAE:
    """Decodes the audio latents of LTX and MiniMax H3. Its attributes are those that LTX's nodes read."""

    latent_channels = 8
    first_stage_model = SimpleNamespace(
        latent_frequency_bins=16,
        output_sample_rate=48000,
        num_of_latents_from_frames=lambda frame_count, frame_rate: math.ceil(frame_count / frame_rate * 25),
    )

    def decode(self, latent):
        return latent.reshape(len(latent), -1, 2).clone()
