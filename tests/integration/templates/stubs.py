"""Replacements for the nodes that read files. They keep those nodes' ids and input names."""

import json
import zlib
from fractions import Fraction
from inspect import signature

import comfy.clip_vision
import comfy.model_management
import comfy.sd
import comfy.supported_models
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import InputImpl, Types
from torch.nn.functional import interpolate

from .configurations import MODEL_CONFIGS, TEXT_WIDTH, VAE_CONFIGS, find_config
from .vaes import AudioVAE, build_image_vae

IMAGE_SIZE = 1024
VIDEO_SHAPE = (5, 480, 864)  # frames, height, width
LINK_TYPES = {"model": "MODEL", "clip": "CLIP", "vae": "VAE", "value": "IMAGE,VIDEO"}
STUB_NODES = {}


def register_node(node_id, *return_types, is_output=False):
    """Add the decorated function to STUB_NODES. Its parameters become the node's inputs."""

    def register_function(function):
        inputs = {name: (LINK_TYPES.get(name, "STRING"),) for name in signature(function).parameters}
        attributes = {
            "INPUT_TYPES": classmethod(lambda _: {"required": inputs}),
            "RETURN_TYPES": return_types,
            "OUTPUT_NODE": is_output,
            "FUNCTION": "execute",
            "execute": staticmethod(function),
        }
        STUB_NODES[node_id] = type(node_id, (), attributes)
        return function

    return register_function


def generate_noise(seed_text, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed_text.encode())))


def generate_frames(file_name, frame_count, height, width):
    colors = generate_noise(file_name, frame_count, 3, 16, 16).sigmoid()
    return interpolate(colors, (height, width), mode="bilinear").movedim(1, -1)


def build_model(file_name):
    config = find_config(MODEL_CONFIGS, file_name)
    model_class = getattr(comfy.supported_models, config.class_name)
    model_config = model_class(model_class.unet_config)
    model_config.unet_config |= config.unet_config  # after the constructor, which applies unet_extra_config
    model_config.set_inference_dtype(torch.float32, None)
    model = model_config.get_model({}, "")
    for name, tensor in model.diffusion_model.state_dict().items():
        if tensor.is_floating_point():
            fan_in = tensor[0].numel() if tensor.ndim > 1 else 100
            is_scale = tensor.ndim == 1 and not name.endswith("bias")
            tensor.copy_(generate_noise(file_name + name, *tensor.shape) * fan_in**-0.5 + is_scale)
    # DDiT weighs the VAE's cost against the size of the linear layers. This unused module reports the released size.
    placeholder = model.diffusion_model.placeholder_layer = torch.nn.Module()
    placeholder.in_features, placeholder.out_features = int(config.real_weight_count), 1
    return ModelPatcher(model, comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device())


class TextEncoder:
    """Encodes each prompt as its own random embedding, and generates one fixed JSON caption."""

    def tokenize(self, text, **_):
        return [zlib.crc32(text.encode())]

    def encode_from_tokens_scheduled(self, tokens):
        embedding = generate_noise(str(tokens), 1, 16, TEXT_WIDTH)
        return [[embedding, {"pooled_output": embedding[:, 0]}]]

    def generate(self, tokens, **_):
        return tokens

    def decode(self, tokens):
        return json.dumps({"expanded_caption": "a caption", "instruction_caption": {}})


class VisionEncoder:
    def encode_image(self, image, crop):
        output = comfy.clip_vision.Output()
        output.penultimate_hidden_states = generate_noise("clip_vision", 1, 257, 1280)
        return output


class LatentUpscaler(torch.nn.Upsample):
    def get_dtype(self):
        return torch.float32


@register_node("UNETLoader", "MODEL")
def load_model(unet_name):
    return (build_model(unet_name),)


@register_node("VAELoader", "VAE")
def load_vae(vae_name):
    return (AudioVAE() if "audio" in vae_name else build_image_vae(find_config(VAE_CONFIGS, vae_name)),)


@register_node("LTXVAudioVAELoader", "VAE")
def load_audio_vae():
    return (AudioVAE(),)


@register_node("CLIPLoader", "CLIP")
@register_node("LTXAVTextEncoderLoader", "CLIP")
def load_text_encoder():
    return (TextEncoder(),)


@register_node("CLIPVisionLoader", "CLIP_VISION")
def load_vision_encoder():
    return (VisionEncoder(),)


@register_node("CheckpointLoaderSimple", "MODEL", "CLIP", "VAE")
def load_checkpoint(ckpt_name):
    return *load_model(ckpt_name), *load_text_encoder(), *load_vae(ckpt_name)


@register_node("LoraLoaderModelOnly", "MODEL")
@register_node("LoadLoraModel", "MODEL")
def apply_lora(model):
    """Patch every linear layer with a random rank-2 LoRA, through ComfyUI's own LoRA loading."""
    lora = {}
    for name, layer in model.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            lora[f"{name}.lora_up.weight"] = generate_noise(f"{name}.up", layer.out_features, 2) * 0.05
            lora[f"{name}.lora_down.weight"] = generate_noise(f"{name}.down", 2, layer.in_features) * 0.05
    return (comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0],)


@register_node("LoraLoader", "MODEL", "CLIP")
def apply_text_encoder_lora(model, clip):
    """The templates use this node for text encoder LoRAs only."""
    return model, clip


@register_node("LatentUpscaleModelLoader", "LATENT_UPSCALE_MODEL")
def load_latent_upscaler():
    device = torch.device("cpu")
    return (ModelPatcher(LatentUpscaler(scale_factor=(1, 2, 2)), device, device),)


@register_node("LoadImage", "IMAGE", "MASK")
def load_image(image):
    return generate_frames(image, 1, IMAGE_SIZE, IMAGE_SIZE), torch.zeros(1, 64, 64)


@register_node("LoadVideo", "VIDEO")
def load_video(file):
    components = Types.VideoComponents(images=generate_frames(file, *VIDEO_SHAPE), frame_rate=Fraction(24))
    return (InputImpl.VideoFromComponents(components),)
