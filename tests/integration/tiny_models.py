"""ComfyUI's model classes, tiny and with random weights."""

from dataclasses import fields, replace
from functools import cache

import comfy.controlnet
import comfy.latent_formats
import comfy.ldm.chroma.model
import comfy.ldm.flux.controlnet
import comfy.ldm.flux.model
import comfy.ldm.hunyuan_video.model
import comfy.model_management
import comfy.ops
import comfy.supported_models as models
import torch

from ddit_core.cli.loading import create_random_model
from ddit_core.demo.models import build_mini_config

from .graphs import Graph, generate_noise, relax_resolution_limits

DIT_CONFIG = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 32, "hidden_size": 64, "mlp_ratio": 2.0,
    "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [8, 12, 12], "theta": 10000, "patch_size": 2,
    "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": [],
}  # fmt: skip
WAN_CONFIG = {"dim": 64, "ffn_dim": 64, "num_heads": 2, "num_layers": 2, "text_dim": 32, "model_type": "t2v"}
VACE_CONFIG = WAN_CONFIG | {"model_type": "vace", "vace_layers": 1, "vace_in_dim": 96}
LUMINA_CONFIG = {
    "in_channels": 16, "dim": 64, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2,
    "cap_feat_dim": 32, "axes_dims": [8, 12, 12], "qk_norm": True,
}  # fmt: skip
Z_IMAGE_CONFIG = LUMINA_CONFIG | {
    "dim": 256,
    "n_heads": 8,
    "z_image_modulation": True,
    "time_scale": 1e3,
    "pad_tokens_multiple": 32,
}
IMAGE_SHAPE, VIDEO_SHAPE = (1, 16, 16, 24), (1, 16, 3, 16, 24)


def build_dit_config(params_class, **overrides):
    """Return the entries that are fields of `params_class`, which differ between ComfyUI versions."""
    field_names = {field.name for field in fields(params_class)}
    return {name: value for name, value in (DIT_CONFIG | overrides).items() if name in field_names}


def build_flux_config(**overrides):
    return build_dit_config(comfy.ldm.flux.model.FluxParams, **overrides)


FLUX2_CONFIG = build_flux_config(
    in_channels=128, out_channels=128, patch_size=1, axes_dim=[8] * 4, vec_in_dim=None, global_modulation=True,
    mlp_silu_act=True, qkv_bias=False, ops_bias=False, default_ref_method="index", txt_ids_dims=[3],
)  # fmt: skip
CHROMA_CONFIG = build_dit_config(
    comfy.ldm.chroma.model.ChromaParams,
    in_channels=64,
    out_channels=64,
    in_dim=64,
    out_dim=64,
    hidden_dim=32,
    n_layers=1,
)
HUNYUAN_CONFIG = build_dit_config(
    comfy.ldm.hunyuan_video.model.HunyuanVideoParams, patch_size=[1, 2, 2], byt5=False, meanflow=False,
    use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False,
)  # fmt: skip
QWEN_CONFIG = {
    "num_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 32,
    "axes_dims_rope": (8, 12, 12),
}
SD3_CONFIG = {
    "in_channels": 16, "depth": 2, "input_size": None, "adm_in_channels": 32, "num_patches": 256,
    "pos_embed_max_size": 16,
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 32, "out_features": 128}},
}  # fmt: skip
TINY_MODELS = {
    "FLUX.1 dev": (models.Flux, build_flux_config(), IMAGE_SHAPE),
    "FLUX.1 schnell": (models.FluxSchnell, build_flux_config(guidance_embed=False), IMAGE_SHAPE),
    "FLUX.1 Fill": (models.FluxInpaint, build_flux_config(in_channels=96), IMAGE_SHAPE),
    "FLUX.1 Canny": (models.Flux, build_flux_config(in_channels=32), IMAGE_SHAPE),
    "Wan T2V": (models.WAN21_T2V, WAN_CONFIG, VIDEO_SHAPE),
    "Wan I2V": (models.WAN21_I2V, WAN_CONFIG | {"model_type": "i2v", "in_dim": 36}, VIDEO_SHAPE),
    "Wan 2.2 I2V": (models.WAN21_T2V, WAN_CONFIG | {"in_dim": 36}, VIDEO_SHAPE),
    "Wan VACE": (models.WAN21_Vace, VACE_CONFIG, VIDEO_SHAPE),
    "Wan 2.2 5B": (models.WAN22_T2V, WAN_CONFIG | {"in_dim": 48, "out_dim": 48}, (1, 48, 3, 16, 24)),
    "Wan Camera": (models.WAN21_Camera, WAN_CONFIG | {"model_type": "camera", "in_dim": 32}, VIDEO_SHAPE),
    "Chroma": (models.Chroma, CHROMA_CONFIG, IMAGE_SHAPE),
    "FLUX.2": (models.Flux2, FLUX2_CONFIG, (1, 128, 8, 12)),
    "Qwen-Image": (models.QwenImage, QWEN_CONFIG, (1, 16, 1, 16, 24)),
    "Lumina 2": (models.Lumina2, LUMINA_CONFIG, IMAGE_SHAPE),
    "Z-Image": (models.ZImage, Z_IMAGE_CONFIG, IMAGE_SHAPE),
    "SD3": (models.SD3, SD3_CONFIG, IMAGE_SHAPE),
    "HunyuanVideo": (models.HunyuanVideo, HUNYUAN_CONFIG, VIDEO_SHAPE),
    "Wan Animate": (models.WAN22_Animate, WAN_CONFIG | {"model_type": "animate", "num_layers": 5}, VIDEO_SHAPE),
}  # fmt: skip
KREA_CONFIG = {
    "features": 64, "tdim": 32, "txtdim": 16, "txtlayers": 2, "heads": 2, "kvheads": 2, "layers": 1, "txtheads": 1,
    "txtkvheads": 1,
}  # fmt: skip
ANIMA_CONFIG = {
    "max_img_h": 64, "max_img_w": 64, "max_frames": 8, "in_channels": 16, "out_channels": 16, "patch_spatial": 2,
    "patch_temporal": 1, "model_channels": 96, "num_blocks": 1, "num_heads": 2, "crossattn_emb_channels": 32,
    "pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 16,
}  # fmt: skip
if hasattr(models, "Krea2"):  # not in ComfyUI 0.3.75
    TINY_MODELS |= {
        "Krea 2": (models.Krea2, KREA_CONFIG, (1, 16, 1, 16, 24)),
        "Anima": (models.Anima, ANIMA_CONFIG, (1, 16, 1, 16, 24)),
    }
H3_CONFIG = {
    "hidden_size": 128, "num_layers": 1, "token_refiner_num_layers": 1, "num_attention_heads": 1,
    "ffn_hidden_size": 64, "text_dim": 32, "time_embed_hidden_size": 32, "time_embed_dim": 32,
}  # fmt: skip
LTXAV_CONFIG = {
    "cross_attention_dim": 32, "audio_cross_attention_dim": 32, "attention_head_dim": 16, "num_attention_heads": 2,
    "audio_attention_head_dim": 16, "audio_num_attention_heads": 2, "caption_channels": 16, "num_layers": 1,
    "connector_attention_head_dim": 16, "connector_num_attention_heads": 1, "connector_num_layers": 1,
}  # fmt: skip
PACKED_MODELS = {  # the config, and the shapes of the video and the audio
    "MiniMaxH3": (H3_CONFIG, [(1, 24, 2, 8, 8), (1, 32, 2, 8)]),
    "LTXAV": (LTXAV_CONFIG, [(1, 128, 2, 4, 4), (1, 8, 6, 16)]),
}


def build_random_prompt(seed):
    return [[generate_noise(1, 6, 32, seed=seed), {"pooled_output": generate_noise(1, 32, seed=seed)}]]


@torch.inference_mode()
def build_random_graph(model_config, shape, **overrides):
    """Return a graph with random weights for `model_config`, an instance of a class in comfy.supported_models."""
    model = create_random_model(model_config, torch.float32)
    return Graph(model, build_random_prompt(1), build_random_prompt(2), shape, **overrides)


@cache
def get_unpatched_graph(name):
    model_class, config, shape = TINY_MODELS[name]
    return build_random_graph(model_class(dict(config)), shape, cfg=2.0)


def build_tiny_graph(name):
    graph = get_unpatched_graph(name)
    return replace(graph, model=relax_resolution_limits(graph.model))


def build_packed_graph(class_name):
    """Return a graph for a model of PACKED_MODELS. The caller passes the latent, which is a NestedTensor."""
    return build_random_graph(getattr(models, class_name)(dict(PACKED_MODELS[class_name][0])), ())


@torch.inference_mode()
def build_controlnet(strength=0.05):
    """Return a random ControlNet for mini-FLUX. Like most for FLUX, it encodes its hint with the VAE."""
    config = build_mini_config("mini-flux", depth=1, depth_single_blocks=1).unet_config
    network = comfy.ldm.flux.controlnet.ControlNetFlux(
        latent_input=True, operations=comfy.ops.disable_weight_init, dtype=torch.float32, **config
    )
    for index, tensor in enumerate(network.state_dict().values()):
        tensor.copy_(generate_noise(*tensor.shape, seed=index) * strength)
    return comfy.controlnet.ControlNet(
        network, compression_ratio=1, latent_format=comfy.latent_formats.Flux(),
        load_device=comfy.model_management.get_torch_device(),
        extra_conds=["y", "guidance"],
    )  # fmt: skip
