"""Mini-edit's prompts, and the scores of edits with a known ground truth."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d

from ddit_core.demo import prompts
from ddit_core.demo.edits import Edit, EditScorer, draw_edit

SCENE = prompts.parse_prompt("two striped red circles on pebbled navy")


def extract_edge_features(image):
    x = image[0].movedim(-1, 0) / 255
    return avg_pool2d(torch.cat([x, (x - x.roll(1, -1)).abs(), (x - x.roll(1, -2)).abs()]), 8).flatten(1).T


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Make the RED circles blue!", ["blue", "circle"]),
        ("\ufeff three  stars\r\n", ["star"]),
        ("on gray tiles", ["tiled", "grey"]),
        ("something else", []),
    ],
)
def test_edit_prompt_uses_last_word_per_slot(text, words):
    assert prompts.parse_edit(text) == words
    rows = prompts.encode_words(words)[0][0].any(1).nonzero().flatten().tolist()
    assert rows == [row for row, slot in enumerate(prompts.SLOTS.values()) if set(slot) & set(words)]


@pytest.mark.parametrize(("slot", "word"), [("color", "blue"), ("finish", "plain"), ("backdrop", "wavy")])
def test_only_ground_truth_is_correct_and_preserves_unedited_region(slot, word):
    edit = Edit(SCENE, slot, word, seed=1)
    scorer, target = EditScorer(edit, 128, 128, extract_edge_features), edit.render_target(128, 128)
    scores = [scorer.compare_images(candidate, target) for candidate in scorer.candidates]
    assert [score["edit_right"] for score in scores] == [100] + [0] * (len(prompts.SLOTS[slot]) - 1)
    assert 0.03 < scorer.mask.float().mean() < 0.97 and scores[0]["kept_psnr"] > 50
    noisy_scores = scorer.compare_images(target ^ 8, target)
    assert noisy_scores["kept_psnr"] == pytest.approx(30.07, abs=0.2)
    assert noisy_scores["kept_psnr_change"] == noisy_scores["kept_psnr"] - scores[0]["kept_psnr"]


@given(st.randoms(use_true_random=False))
def test_random_edit_changes_slot_to_new_word(rng):
    edit = draw_edit(prompts.draw_prompt(rng))
    assert edit.word in prompts.SLOTS[edit.slot] and edit.word not in edit.scene
