"""What each sampler run of the 25 most used official templates does under `balanced` and `fast`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Accelerated:
    """The number of steps that the network evaluates at half and at full resolution, and of those that it skips.

    `max_nmse` bounds each stream's mean squared error to the baseline over the baseline's variance. It is about twice
    the measured value, and at least 1e-4. It is None after an upscale through the VAE, since the linear VAE keeps only
    three channels of the latent.
    """

    low: int = 0
    full: int
    skipped: int
    uses_vae: bool = False
    max_nmse: float | None = None


@dataclass(frozen=True)
class Unaccelerated:
    step_count: int
    reason: str  # a part of the log message


FEW_STEPS = "6 steps or fewer"
WITHIN_BUDGET = "covers all 8 steps"
WHOLE_STEP_MODEL = "predicts each whole step"
NOT_A_FLOW_MODEL = "not sampled as a flow model"


def expect_unaccelerated(*runs):
    return {"balanced": [*runs], "fast": [*runs]}


H3_BALANCED = [Accelerated(full=8, skipped=12, max_nmse=1e-4)]
H3_WITH_REFERENCES = {"balanced": H3_BALANCED, "fast": [Accelerated(low=2, full=5, skipped=13, max_nmse=0.016)]}
H3_IMAGE = expect_unaccelerated(Unaccelerated(6, WHOLE_STEP_MODEL))
LTX_25 = expect_unaccelerated(Unaccelerated(8, WITHIN_BUDGET), Unaccelerated(3, FEW_STEPS))
QWEN_IMAGE_21 = {
    "balanced": [Accelerated(full=11, skipped=14, max_nmse=0.006)],
    "fast": [Accelerated(full=7, skipped=18, max_nmse=0.016)],
}

# In order of usage. Each list has one entry per sampler run, in execution order.
EXPECTED_RUNS = {
    "video_wan2_2_14B_i2v": {
        "balanced": [Accelerated(full=5, skipped=5, max_nmse=5e-4), Accelerated(full=5, skipped=5, max_nmse=0.02)],
        "fast": [
            Accelerated(low=3, full=3, skipped=4, uses_vae=True, max_nmse=0.012),  # the VAE downscales the start image
            Accelerated(full=4, skipped=6, max_nmse=0.05),
        ],
    },
    "video_ltx2_3_i2v": {
        "balanced": [Accelerated(full=6, skipped=2, max_nmse=1e-4), Unaccelerated(3, FEW_STEPS)],
        "fast": [Accelerated(full=5, skipped=3, max_nmse=1e-4), Unaccelerated(3, FEW_STEPS)],
    },
    "image_z_image_turbo": {
        "balanced": [Accelerated(full=6, skipped=2, max_nmse=0.1)],
        "fast": [Accelerated(low=5, full=2, skipped=1, uses_vae=True)],
    },
    "video_minimax_h3_i2v": {
        "balanced": H3_BALANCED,
        "fast": [Accelerated(low=5, full=2, skipped=13, uses_vae=True)],
    },
    "image_qwen_image_2_1_image_edit": QWEN_IMAGE_21,
    "image_krea2_turbo_t2i": {
        "balanced": [Accelerated(full=6, skipped=2, max_nmse=0.1)],
        "fast": [Accelerated(low=6, full=2, skipped=0, uses_vae=True)],
    },
    "video_minimax_h3_r2v": H3_WITH_REFERENCES,
    "image_minimax_h3_image_character_swap": H3_IMAGE,
    "video_minimax_h3_t2v": {
        "balanced": H3_BALANCED,
        "fast": [Accelerated(low=7, full=2, skipped=11, uses_vae=True)],
    },
    "video_ltx2_5_i2v": LTX_25,
    "image_moss_image_t2i": {
        "balanced": [Accelerated(full=14, skipped=11, max_nmse=0.06)],
        "fast": [Accelerated(full=10, skipped=15, max_nmse=0.12)],
    },
    "image_ideogram_4_6_image_edit": {
        "balanced": [Accelerated(full=9, skipped=3, max_nmse=3e-4)],
        "fast": [Accelerated(low=5, full=3, skipped=4, uses_vae=True)],
    },
    "image_minimax_h3_image_edit": H3_IMAGE,
    "video_minimax_h3_character_swap": H3_WITH_REFERENCES,
    "image_qwen_image_2_1_turbo_image_edit": {
        "balanced": [Accelerated(full=6, skipped=2, max_nmse=3e-4)],
        "fast": [Accelerated(full=5, skipped=3, max_nmse=6e-4)],
    },
    "image_qwen_image_edit_2509": {
        "balanced": [Unaccelerated(4, FEW_STEPS)],
        "fast": [Accelerated(low=2, full=2, skipped=0, uses_vae=True)],
    },
    "video_wan2_2_5B_ti2v": {
        "balanced": [Accelerated(low=8, full=7, skipped=5, uses_vae=True)],
        "fast": [Accelerated(low=11, full=3, skipped=6, uses_vae=True)],
    },
    "image_qwen_image_edit_2511_int8": {
        "balanced": [Accelerated(low=7, full=6, skipped=27, uses_vae=True)],
        "fast": [Accelerated(low=7, full=3, skipped=30, uses_vae=True)],
    },
    "video_pika_h3_flex_ref2va": expect_unaccelerated(Unaccelerated(6, FEW_STEPS)),
    "video_fastvideo_fasth3_i2v": {
        "balanced": [Accelerated(full=6, skipped=2, max_nmse=4e-4)],
        "fast": [Accelerated(full=5, skipped=3, max_nmse=0.0015)],
    },
    "image_minimax_h3_image_t2i": H3_IMAGE,
    "image_sdxl_simple": expect_unaccelerated(Unaccelerated(25, NOT_A_FLOW_MODEL)),
    "video_ltx2_5_t2v": LTX_25,
    "video_wan_animate2": expect_unaccelerated(Unaccelerated(6, FEW_STEPS)),
    "image_qwen_image_2_1_t2i": QWEN_IMAGE_21,
}
