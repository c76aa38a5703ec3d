"""ImageReward-v1.0 (arXiv 2304.05977) on transformers' BLIP. Its own package does not import with transformers 5."""

import json
import re
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import linear
from torchvision import transforms

from ...utils.errors import import_optional

FILES = ("ImageReward.pt", "med_config.json")
# The constants are those of the reference implementation.
SIDE, PATCH_SIZE, HEAD_WIDTH, MAX_TOKEN_COUNT = 224, 16, 64, 35
PIXEL_MEAN, PIXEL_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
REWARD_MEAN, REWARD_STD = 0.16717362830052426, 1.0333394966054072
VISION_KEY_MAP = {  # a pattern in the file's keys, and its replacement for transformers
    "cls_token": "embeddings.class_embedding",
    "pos_embed": "embeddings.position_embedding",
    r"patch_embed\.proj": "embeddings.patch_embedding",
    r"^norm\.": "post_layernorm.",
    r"\.norm": ".layer_norm",
    r"attn\.proj": "attn.projection",
    r"\.attn": ".self_attn",
    "^blocks": "encoder.layers",
}


def _select_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


class ImageReward:
    def __init__(self, directory: Path, tokenizer_directory: Path) -> None:
        transformers = import_optional("transformers")
        state = torch.load(directory / FILES[0], "cpu", weights_only=True)
        vision = _select_prefix(state, "blip.visual_encoder.")
        for pattern, replacement in VISION_KEY_MAP.items():
            vision = {re.sub(pattern, replacement, name): value for name, value in vision.items()}
        width, depth = vision["post_layernorm.weight"].numel(), sum(name.endswith("qkv.bias") for name in vision)
        self.vision = transformers.BlipVisionModel(
            transformers.BlipVisionConfig(
                hidden_size=width, intermediate_size=4 * width, num_hidden_layers=depth, image_size=SIDE,
                num_attention_heads=width // HEAD_WIDTH, patch_size=PATCH_SIZE, layer_norm_eps=1e-6,
            )
        ).eval()  # fmt: skip
        self.vision.load_state_dict(vision)
        config = json.loads((directory / FILES[1]).read_text("utf-8")) | {"encoder_hidden_size": width}
        self.text = transformers.BlipTextModel(transformers.BlipTextConfig(**config), add_pooling_layer=False).eval()
        text = _select_prefix(state, "blip.text_encoder.")
        self.text.load_state_dict({name: text[name] for name in self.text.state_dict()})
        head = list(_select_prefix(state, "mlp.layers.").values())  # linear layers, without activations
        self.head = list(zip(head[::2], head[1::2], strict=True))
        self.tokenizer = transformers.BertTokenizer.from_pretrained(tokenizer_directory)
        crop = transforms.Resize(SIDE, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(SIDE)
        self.preprocess = transforms.Compose(
            [*crop, transforms.ToTensor(), transforms.Normalize(PIXEL_MEAN, PIXEL_STD)]
        )

    def __call__(self, prompt: str, image: Image.Image) -> float:
        tokens = self.tokenizer(prompt, truncation=True, max_length=MAX_TOKEN_COUNT, return_tensors="pt")
        features = self.vision(self.preprocess(image)[None]).last_hidden_state
        x = self.text(tokens.input_ids, encoder_hidden_states=features).last_hidden_state[:, 0]
        for weight, bias in self.head:
            x = linear(x, weight, bias)
        return (float(x) - REWARD_MEAN) / REWARD_STD
