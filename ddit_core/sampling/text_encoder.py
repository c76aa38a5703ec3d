"""Encodes prompts for the trainer and the benchmark."""

from collections.abc import Iterable
from typing import Any

import comfy.model_management
import torch

from ..models.base import ModelFamily
from ..utils.errors import DDiTError


@torch.inference_mode()
def encode_prompts(clip: Any, prompts: Iterable[str]) -> dict[str, Any]:
    """Return the conditioning of each of `prompts`. One call for all of them loads `clip` once."""
    conditionings = {}
    for prompt in dict.fromkeys(prompts):
        comfy.model_management.throw_exception_if_processing_interrupted()
        conditionings[prompt] = clip.encode_from_tokens_scheduled(clip.tokenize(prompt))
    return conditionings


def validate_text_encoder(family: ModelFamily, clip: Any, strict: bool = False) -> None:
    """Raise DDiTError if `clip` has the wrong width for FLUX or Wan, or if `strict` and it has the wrong tokenizer."""
    if (targets := family.adapter_targets) is None:
        return
    (embedding, _), tokenizer = encode_prompts(clip, [""])[""][0], type(getattr(clip, "tokenizer", None))
    is_wrong = embedding.shape[-1] != family.diffusion_model.get_submodule(targets.text_embed).in_features
    if strict and tokenizer.__module__.startswith("comfy."):
        is_wrong |= not issubclass(tokenizer, family.model.model.model_config.clip_target().tokenizer)
    if is_wrong:
        requirement = f"{targets.family_name} needs {targets.text_encoders}"
        raise DDiTError(f"The clip input holds another model's text encoder. {requirement}.")
