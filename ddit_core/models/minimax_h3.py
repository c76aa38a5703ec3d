"""MiniMax H3, whose latent packs a video stream and an audio stream, and its image model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import comfy.utils
from torch import Tensor

from ..ops.resampler import DCTResampler
from ..ops.resize import get_spatial_shape
from ..ops.shapes import LatentLayout
from ..planning.profile import ModelProfile
from .base import CONSERVATIVE_SPECTRUM, ConditionTransform, Conds, ModelFamily, map_latents

PAYLOAD_KEY, VIDEO_SHIFT_KEY = "minimax_payload", "minimax_h3_sigma_shift_video"
VIDEO_CHANNELS = 24  # of the released model; the latent format gives the audio's 32


def _map_payload(payload: dict[str, Any], transform: ConditionTransform) -> dict[str, Any]:
    """Return `payload` transformed. Its latents are the keyframes and then the references, whose shapes it repeats."""
    latents = map_latents(payload.get("cond_video_latents", []), transform)
    shapes, references = list(map(get_spatial_shape, latents)), list(map(dict, payload.get("refs", ())))
    for reference in reversed(references):
        if "latent" in reference:
            reference["latent_h"], reference["latent_w"] = shapes.pop()
    return payload | {"cond_video_latents": latents, "refs": references}


class MiniMaxH3Family(ModelFamily):
    model_classes = ("MiniMaxH3",)
    profile = ModelProfile(CONSERVATIVE_SPECTRUM, {1: 1.0, 2: 0.2, 4: 0.08})  # estimated from its FLOPs
    condition_mappers = {PAYLOAD_KEY: _map_payload}
    has_spatial_layout = True
    full_vae_cost = 2  # its VAE is a large transformer

    @property
    def latent_channels(self) -> int:
        return getattr(self.diffusion_model, "latents_dim", VIDEO_CHANNELS)

    @property
    def predicts_whole_steps(self) -> bool:
        """True with PDD output heads, which a LoRA adds when the model is loaded."""
        return getattr(getattr(self.diffusion_model, "final_layer", None), "pdd_steps", 1) > 1

    def get_latent_layout(self, size: Sequence[int], stream_sizes: Sequence[Sequence[int]] = ()) -> LatentLayout:
        if len(stream_sizes) < 2:
            return super().get_latent_layout(size)
        return replace(super().get_latent_layout(stream_sizes[0], stream_sizes), video_shape=tuple(stream_sizes[0][1:]))

    def estimate_condition_ratio(self, frame_count: int) -> float:
        return 1 / frame_count  # one keyframe

    def apply_low_resolution(
        self, apply_model: Callable[..., Tensor], resampler: DCTResampler, x: Tensor, sigma: Tensor, conds: Conds
    ) -> Tensor:
        """Return the packed prediction for `x`, with the video at low resolution and the audio unchanged.

        H3 derives the audio's sigma from the video's through their time shifts. The downscaled video's sigma is
        shifted by 1 / r, so dividing the video's shift by r keeps the audio's sigma. ComfyUI carries the audio on the
        video's schedule, scaled by the ratio of the shifts, so the audio takes the same gain as the video.
        """
        if len(conds.get("latent_shapes") or ()) < 2:
            return super().apply_low_resolution(apply_model, resampler, x, sigma, conds)
        (video, audio), ratio = comfy.utils.unpack_latents(x, conds["latent_shapes"]), resampler.side_ratio
        video_sigma, audio_sigma = (self.get_latent_sigma(stream, sigma, conds) for stream in (video, audio))
        video_input, audio_input = (
            resampler.downscale_input(video, video_sigma),
            resampler.compute_gain(audio_sigma) * audio,
        )
        model_input, shapes = comfy.utils.pack_latents([video_input, audio_input])
        conds, options = self.downscale_conds(resampler, video, sigma, conds), conds["transformer_options"]
        video_shift = options.get(VIDEO_SHIFT_KEY, self.diffusion_model.sigma_shift_video)
        conds[PAYLOAD_KEY]["audio_scale"] /= ratio
        conds |= {"latent_shapes": shapes, "transformer_options": options | {VIDEO_SHIFT_KEY: video_shift / ratio}}
        denoised = apply_model(model_input, resampler.shift_sigma(sigma.float()), **conds)
        denoised_video, denoised_audio = comfy.utils.unpack_latents(denoised, shapes)
        denoised_video = resampler.upscale_denoised(video, video_sigma, video_input, denoised_video)
        return comfy.utils.pack_latents([denoised_video, ratio * denoised_audio])[0]


class MiniMaxH3ImageFamily(MiniMaxH3Family):
    model_classes = ("MiniMaxH3Image",)
    placeholder_config = {"pdd_sigmas": [1.0, 0.5, 0.0]}
    predicts_whole_steps = True
