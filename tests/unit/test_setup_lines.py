"""The parser of set-up lines."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddit_core.benchmark.setup_line import match_name, parse_setup_line


@pytest.mark.parametrize(
    "line",
    [
        "fast budget=5 steps=10",
        "fast budget = 5 steps =10",
        "fast, budget=5, steps=10,",
        "fast: budget= 5;steps=10",
        "fast\uff0cbudget\uff1d5\uff0csteps\uff1d10",
        "fast budget=\u201c5\u201d steps='10'",
    ],
)
def test_separators_and_quotes_are_equivalent(line):
    assert parse_setup_line(line) == [("fast", {"budget": "5", "steps": "10"})]


def test_value_keeps_spaces_commas_and_backslashes():
    line = r"""manual manual=16x4p, 16x2p, 18xp, adapter=mum's\my file.safetensors + Load LoRA name="a + b=c" x=-1"""
    assert parse_setup_line(line) == [
        ("manual", {"manual": "16x4p, 16x2p, 18xp", "adapter": r"mum's\my file.safetensors"}),
        ("Load LoRA", {"name": "a + b=c", "x": "-1"}),
    ]


@given(st.text(st.characters(exclude_characters='"\u201c\u201d\u2018\u2019\uff1d\uff0c')))
def test_quoted_value_is_unchanged(value):
    assert parse_setup_line(f'node name="{value}" steps=3') == [("node", {"name": value, "steps": "3"})]


def test_exact_match_is_preferred():
    assert [match_name(word, ["A_b", "ab"]) for word in ("ab", "A b", "c")] == ["ab", "A_b", "c"]
