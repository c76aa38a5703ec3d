"""The mini models: their weights, prompts and ground truth. MODEL_CARD.md describes them."""

from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
ADAPTERS_DIRECTORY = Path(__file__).with_name("adapters")
