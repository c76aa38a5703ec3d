"""The three extra scores, on their models' classes with random weights."""

import json

import numpy as np
import pytest
import scipy.linalg
import torch
import torch_fidelity.feature_extractor_inceptionv3 as inception
import transformers

from ddit_core.benchmark.scores import extras

TINY_CONFIG = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 1}
PROMPTS = ["a", "b a", "b " * 200, "a a"]


@pytest.fixture
def samples():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        images = torch.randint(256, (4, 2, 6, 4, 3), dtype=torch.uint8).repeat_interleave(8, 2).repeat_interleave(8, 3)
        yield [(prompt, *image_pair) for prompt, image_pair in zip(PROMPTS, images, strict=True)]


def compute_score(name, samples):
    return extras.SCORE_LOADERS[name](print)(samples).value


def test_fid_matches_frechet_distance_of_inception_features(samples, monkeypatch):
    modules, network_class = [], inception.FeatureExtractorInceptionV3

    def randomize_weights(module, _):
        modules.append(module)
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)

    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *args, **kwargs: None)
    monkeypatch.setattr(network_class, "load_state_dict", randomize_weights)
    value = compute_score("fid", samples)
    a, b = (
        modules[0](torch.stack([sample[side] for sample in samples]).movedim(-1, 1))[0].double().numpy()
        for side in (1, 2)
    )
    (a0, b0), mean_term = (x - x.mean(0) for x in (a, b)), np.square(a.mean(0) - b.mean(0)).sum()
    covariance_term = np.square(a0).sum() + np.square(b0).sum() - 2 * scipy.linalg.svdvals(a0 @ b0.T).sum()
    assert value == pytest.approx(mean_term + covariance_term / 3, rel=1e-2) and value > 0


def test_clip_score_is_100_times_cosine(samples, tmp_path, monkeypatch):
    vocabulary = {word: index for index, word in enumerate(["a</w>", "b</w>", "<|startoftext|>", "<|endoftext|>"])}
    text = TINY_CONFIG | {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 3}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=TINY_CONFIG, projection_dim=2)
    )
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer)
    images = [image.numpy() for _, image, _ in samples]
    inputs = processor(text=PROMPTS, images=images, return_tensors="pt", padding=True, truncation=True, max_length=77)
    with torch.no_grad():
        model.text_projection.weight *= model(**inputs).logits_per_text.trace().sign()
        cosines = model(**inputs).logits_per_text.diag() / model.logit_scale.exp()
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(extras, "CLIP", str(tmp_path))
    assert 0 < compute_score("clip", samples) == pytest.approx(float(100 * cosines.clamp(min=0).mean()), abs=0.01)


def test_image_reward_loads_published_keys_and_depends_on_prompt_and_image(samples, tmp_path, monkeypatch):
    def create_layer(name, *shape):
        return {f"{name}.weight": torch.randn(shape) / 4, f"{name}.bias": torch.randn(shape[0]) / 4}

    vision = {"cls_token": torch.randn(1, 1, 64), "pos_embed": torch.randn(1, 197, 64)}
    shapes = {"patch_embed.proj": (64, 3, 16, 16), "norm": (64,), "blocks.0.norm1": (64,), "blocks.0.norm2": (64,)}
    shapes |= {"blocks.0.attn.qkv": (192, 64), "blocks.0.attn.proj": (64, 64)}
    for name, shape in (shapes | {"blocks.0.mlp.fc1": (256, 64), "blocks.0.mlp.fc2": (64, 256)}).items():
        vision |= create_layer(name, *shape)
    config = TINY_CONFIG | {"vocab_size": 7, "encoder_hidden_size": 64, "initializer_range": 0.2}
    text = transformers.BlipTextModel(transformers.BlipTextConfig(**config), add_pooling_layer=False).state_dict()
    state = {f"blip.visual_encoder.{name}": value for name, value in vision.items()}
    state |= {f"blip.text_encoder.{name}": value for name, value in text.items()}
    torch.save(
        state | create_layer("mlp.layers.0", 8, 64) | create_layer("mlp.layers.2", 1, 8), tmp_path / "ImageReward.pt"
    )
    (tmp_path / "med_config.json").write_text(json.dumps(config))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    for name in ("IMAGE_REWARD", "BERT"):
        monkeypatch.setattr(extras, name, str(tmp_path))
    (_, first, second), *_ = samples
    scores = [
        compute_score("image_reward", [(prompt, x, x)])
        for prompt, x in (("a", first), ("b " * 200, first), ("a", second))
    ]
    assert len(set(scores)) == 3 and compute_score("image_reward", [("a", first, first)] * 2) == scores[0]
