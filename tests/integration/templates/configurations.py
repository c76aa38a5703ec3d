"""The tiny architecture that replaces each model file, and the latent space of each VAE file."""

from dataclasses import dataclass

TEXT_WIDTH = 32


@dataclass(frozen=True)
class ModelConfig:
    class_name: str  # in comfy.supported_models
    unet_config: dict
    real_weight_count: float  # of the full-size architecture, rounded


@dataclass(frozen=True)
class VAEConfig:
    latent_format_name: str  # in comfy.latent_formats
    spatial_ratio: int
    temporal_ratio: int | None = None  # None for a VAE with 4-D latents
    image_channels: int = 3


WAN = {"dim": 16, "ffn_dim": 32, "num_heads": 1, "num_layers": 1, "text_dim": TEXT_WIDTH}
H3 = {
    "hidden_size": 32, "num_layers": 1, "token_refiner_num_layers": 1, "num_attention_heads": 1,
    "attention_head_dim": 32, "rope_inv_freq_len": 4, "ffn_hidden_size": 32, "text_dim": TEXT_WIDTH,
    "time_embed_hidden_size": 32, "time_embed_dim": 32,
}  # fmt: skip
# The released sigma grid is in the model file's metadata. This one is uniform with shift 3.
H3_IMAGE = H3 | {"pdd_steps": 6, "pdd_sigmas": [1.0, 0.9375, 0.8571, 0.75, 0.6, 0.375, 0.0]}
LTXAV = {
    "cross_attention_dim": 32, "audio_cross_attention_dim": 32, "attention_head_dim": 32, "num_attention_heads": 1,
    "audio_attention_head_dim": 32, "audio_num_attention_heads": 1, "caption_channels": TEXT_WIDTH // 2,
    "num_layers": 1, "connector_attention_head_dim": 16, "connector_num_attention_heads": 1, "connector_num_layers": 1,
}  # fmt: skip
Z_IMAGE = {
    "in_channels": 16, "dim": 256, "n_layers": 1, "n_refiner_layers": 0, "n_heads": 1, "n_kv_heads": 1,
    "cap_feat_dim": TEXT_WIDTH, "axes_dims": [64, 96, 96], "axes_lens": [1536, 512, 512], "qk_norm": True,
    "multiple_of": 32, "ffn_dim_multiplier": 0.125, "z_image_modulation": True, "time_scale": 1e3,
    "pad_tokens_multiple": 32,
}  # fmt: skip
KREA_2 = {
    "features": 32, "tdim": 32, "txtdim": TEXT_WIDTH // 2, "txtlayers": 2, "heads": 1, "kvheads": 1, "layers": 1,
    "txtheads": 1, "txtkvheads": 1,
}  # fmt: skip
QWEN = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 1, "axes_dims_rope": (4, 6, 6)}
MOSS = {"dim": 32, "ffn_dim": 32, "num_heads": 1, "num_layers": 1, "text_dim": TEXT_WIDTH}
IDEOGRAM = {
    "num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 32, "intermediate_size": 32, "adaln_dim": 32,
    "llm_features_dim": TEXT_WIDTH, "mrope_section": [6, 5, 5],
}  # fmt: skip
SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1, 1, 1],
    "num_res_blocks": [0, 0, 0], "transformer_depth": [], "transformer_depth_output": [0, 0, 0],
    "transformer_depth_middle": 1, "use_spatial_transformer": True, "context_dim": TEXT_WIDTH, "legacy": False,
    "num_classes": "sequential", "adm_in_channels": TEXT_WIDTH + 6 * 256, "num_head_channels": 32,
}  # fmt: skip

# Each key is a file name prefix. The first match applies.
MODEL_CONFIGS = {
    "wan2.2_i2v": ModelConfig("WAN21_T2V", WAN | {"in_dim": 36}, 14e9),
    "wan2.2_ti2v_5B": ModelConfig("WAN22_T2V", WAN | {"in_dim": 48, "out_dim": 48}, 5e9),
    "wan_animate_2": ModelConfig("WAN_Animate2", WAN, 16e9),
    "ltx-2": ModelConfig("LTXAV", LTXAV, 20e9),
    "minimax_h3_image": ModelConfig("MiniMaxH3Image", H3_IMAGE, 33e9),
    "minimax_h3": ModelConfig("MiniMaxH3", H3, 33e9),
    "fastvideo_fasth3": ModelConfig("MiniMaxH3", H3 | {"gate_compress": True}, 33e9),
    "z_image": ModelConfig("ZImage", Z_IMAGE, 6e9),
    "krea2": ModelConfig("Krea2", KREA_2, 13e9),
    "qwen_image_2.1": ModelConfig("QwenImage21", QWEN | {"context_in_dim": TEXT_WIDTH}, 7e9),
    "qwen_image_edit": ModelConfig("QwenImage", QWEN | {"joint_attention_dim": TEXT_WIDTH}, 20e9),
    "moss_image": ModelConfig("MOSSImage", MOSS, 5e9),
    "ideogram_4.6": ModelConfig("Ideogram46", IDEOGRAM, 9e9),
    "sd_xl": ModelConfig("SDXL", SDXL, 2.6e9),
}
WAN_21_VAE = VAEConfig("Wan21", 8, 4)
VAE_CONFIGS = {
    "wan_2.1_vae": WAN_21_VAE,
    "Wan2_1_VAE": WAN_21_VAE,
    "qwen_image_vae": WAN_21_VAE,
    "wan2.2_vae": VAEConfig("Wan22", 16, 4),
    "ltx-2": VAEConfig("LTXV", 32, 8),
    "minimax_h3": VAEConfig("MiniMaxH3Video", 16, 4),
    "ae.": VAEConfig("Flux", 8),
    "flux2-vae": VAEConfig("Flux2", 16),
    "qwen_image_2.1_vae": VAEConfig("QwenImage21", 16, image_channels=4),
    "sd_xl": VAEConfig("SDXL", 8),
}


def find_config(configs, file_name):
    for prefix, config in configs.items():
        if file_name.startswith(prefix):
            return config
    raise KeyError(f"file_name={file_name!r} starts with none of {list(configs)}")
