"""The renderer of the mini models' reference scenes."""

import torch

from ddit_core.demo.prompts import parse_prompt
from ddit_core.demo.scenes import render_scene


def test_scene_follows_its_prompt_and_seed_at_any_resolution():
    words = parse_prompt("two plain red circles on flat black")
    frames_64, frames_128 = (render_scene(words, side, side, 3, seed=1).float() for side in (64, 128))
    assert (frames_128.unflatten(1, (64, 2)).unflatten(3, (64, 2)).mean((2, 4)) - frames_64).abs().mean() < 2
    assert 0.08 < (frames_64[..., 0] > 150).float().mean() < 0.25 and frames_64[..., 1:].max() < 90
    assert not torch.equal(frames_64[0], frames_64[1])
