"""The mini models' text encoder: one word per slot, as one-hot tokens."""

import random
import re
import zlib

import torch
from torch import Tensor

SLOTS = {
    "count": ("one", "two", "three", "four", "five"),
    "finish": ("plain", "striped", "dotted", "checkered"),
    "color": ("red", "orange", "yellow", "green", "teal", "blue", "purple", "white"),
    "shape": ("circle", "square", "triangle", "ring", "star"),
    "backdrop": ("flat", "faded", "cloudy", "wavy", "tiled", "pebbled"),
    "shade": ("black", "grey", "navy", "olive", "brown", "sand"),
}
WORDS = [word for words in SLOTS.values() for word in words]
EDITABLE_SLOTS = ("finish", "color", "shape", "backdrop", "shade")
DEFAULT_SCENE = ["one", "plain", "red", "circle", "flat", "grey"]
TOKEN_COUNT, EMBEDDING_WIDTH = 8, 64  # as in the training

_SYNONYMS = {
    **{str(number): word for number, word in enumerate(SLOTS["count"], 1)},
    "single": "one",
    "pair": "two",
    "stripe": "striped",
    "stripy": "striped",
    "dot": "dotted",
    "spotted": "dotted",
    "checked": "checkered",
    "chequered": "checkered",
    "cyan": "teal",
    "violet": "purple",
    "ball": "circle",
    "disc": "circle",
    "cloud": "cloudy",
    "wave": "wavy",
    "tile": "tiled",
    "pebble": "pebbled",
    "gray": "grey",
    "sandy": "sand",
    "beige": "sand",
}


def _split_words(prompt: str) -> tuple[list[str], list[str]]:
    """Return the words of `prompt`, and each one's singular form with synonyms replaced."""
    words = re.findall(r"\w+", prompt.casefold())
    return words, [_SYNONYMS.get(stem, stem) for stem in (word.removesuffix("s") for word in words)]


def parse_prompt(prompt: str) -> list[str]:
    """Return one word per slot, or none for an empty `prompt`.

    The models were trained on complete prompts only. A missing slot is filled from DEFAULT_SCENE, and a prompt without
    any known word seeds a random scene.
    """
    words, stems = _split_words(prompt)
    if not words:
        return []
    if not set(stems) & set(WORDS):
        return draw_prompt(random.Random(zlib.crc32(" ".join(words).encode()))).replace(" on ", " ").split()
    is_plural = any(word.endswith("s") and stem in SLOTS["shape"] for word, stem in zip(words, stems, strict=True))
    candidates = [*stems, *["three"] * is_plural, *DEFAULT_SCENE]
    return [next(word for word in candidates if word in options) for options in SLOTS.values()]


def parse_edit(prompt: str) -> list[str]:
    """Return the last word of `prompt` in each of EDITABLE_SLOTS that it names."""
    stems = _split_words(prompt)[1]
    return [word for slot in EDITABLE_SLOTS for word in [stem for stem in stems if stem in SLOTS[slot]][-1:]]


def encode_words(words: list[str]) -> tuple[Tensor, Tensor]:
    """Return the tokens [1, 8, 64] and the pooled vector [1, 64]. No `words` give zeros, the unconditional prompt."""
    tokens = torch.zeros(1, TOKEN_COUNT, EMBEDDING_WIDTH)
    for index, options in enumerate(SLOTS.values()):
        tokens[0, index, [WORDS.index(word) for word in words if word in options]] = 4
    return tokens, tokens.sum(1) / 2


def draw_prompt(rng: random.Random) -> str:
    return "{} {} {} {} on {} {}".format(*(rng.choice(options) for options in SLOTS.values()))


def generate_training_prompts() -> str:
    rng = random.Random(0)
    return "\n".join(draw_prompt(rng) for _ in range(1000))


def generate_evaluation_prompts() -> str:
    """Return prompts that are not among the training prompts, one per line."""
    rng, training_prompts = random.Random(2027), set(generate_training_prompts().splitlines())
    return "\n".join(prompt for _ in range(1200) if (prompt := draw_prompt(rng)) not in training_prompts)
