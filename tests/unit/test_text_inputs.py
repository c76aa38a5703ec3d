"""Parsing and validation of text inputs and prompt files."""

import pytest

from ddit_core.demo.prompts import encode_words, parse_prompt
from ddit_core.planning.config import BudgetPolicy, ScheduleConfig, parse_manual
from ddit_core.training.data import split_prompts
from ddit_core.training.settings import TrainingSettings
from ddit_core.utils.errors import DDiTError
from ddit_core.utils.prompts import DEFAULT_PROMPTS_PATH, load_prompt_text, read_prompts


@pytest.mark.parametrize(
    "text",
    [
        "16x4p, 16x2p, 18xp",
        "\ufeff 16 X 4P ;16×2p,,18*1p,\r\n",
        "16x4p 16x2p\t18 x p",
        "16x4p\r\n\r\n16x2 p\r\n0x4p\r\n18xp",
        "16x4p,\xa016x2p\xa018xp",
    ],
)
def test_manual_schedule_formats_are_equivalent(text):
    assert parse_manual(text) == ((16, 4), (16, 2), (18, 1))


@pytest.mark.parametrize("part", ["16x3p", "16", "4p", "-1xp", "1.5xp", "16x8p", "sixteen"])
def test_invalid_manual_entry_is_reported(part):
    with pytest.raises(DDiTError, match=f"Cannot read '{part}'"):
        parse_manual(f"2x4p, {part}")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"mode": "manual"}, "no steps"),
        ({"budget": BudgetPolicy(float("nan"))}, "budget"),
        ({"order": 4}, "order"),
        ({"quantile": 1.5}, "quantile"),
        ({"min_sigmas": {2: 2}}, "floor"),
    ],
)
def test_invalid_schedule_config_is_rejected(inputs, message):
    with pytest.raises(DDiTError, match=message):
        ScheduleConfig(**inputs)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("three striped red ring on wavy navy", "three striped red ring wavy navy"),
        ("A photo of 3 RED Rings with stripes,\r\non navy waves!", "three striped red ring wavy navy"),
        ("blue stars", "three plain blue star flat grey"),
        ("a square on gray pebbles", "one plain red square pebbled grey"),
        (" \n, ", ""),
    ],
)
def test_demo_prompt_is_normalized(prompt, words):
    assert parse_prompt(prompt) == words.split()


def test_unknown_demo_prompt_is_deterministic_and_empty_prompt_is_unconditional():
    assert parse_prompt("A cat") == parse_prompt("a  cat.") != parse_prompt("a dog") and len(parse_prompt("a cat")) == 6
    assert not any(tensor.any() for tensor in encode_words([]))
    tokens, pooled = encode_words(parse_prompt("one plain red circle on flat black"))
    assert tokens[0].argmax(1).tolist() == [0, 5, 9, 17, 22, 28, 0, 0] and pooled.sum() == 12


def test_prompt_file_with_bom_and_crlf_is_parsed(tmp_path):
    (tmp_path / "List.TXT").write_bytes("\ufeffa café \r\n\r\n  a  dog\r\na cat\r\na dog".encode())
    assert split_prompts(load_prompt_text(' "List.TXT"\n', tmp_path), 0) == split_prompts("a café\na dog\na cat", 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb".encode("utf-16"), "not UTF-8"),
        ("a\nb".encode("utf-16-le"), "not UTF-8"),
        ("café\nb".encode("cp1252"), "not UTF-8"),
        (b"\r\n", "no prompts"),
        (b"same\nsame", "at least 2"),
        (b"a\n" + b"b" * 30_000, "longer than"),
    ],
    ids=range(6),
)
def test_invalid_prompt_file_is_rejected(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(DDiTError, match=message):
        split_prompts(read_prompts(tmp_path / "a.txt"), 0)


def test_prompt_file_outside_input_directory_is_rejected(tmp_path):
    (tmp_path / "private.txt").write_text("a\nb")
    for name in ("../private.txt", str(tmp_path / "private.txt")):
        with pytest.raises(DDiTError, match="must be in"):
            load_prompt_text(name, tmp_path / "input")


def test_held_out_prompts_are_disjoint_from_training_prompts():
    training, held_out = split_prompts(read_prompts(DEFAULT_PROMPTS_PATH), 0)
    assert len(training) > 90 and len(held_out) == 4 and not set(training) & set(held_out)


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "C:\\x", "a/../../x", "..", "", "a\0b", "NUL", "a//b", "a."])
def test_unsafe_adapter_name_is_rejected(name):
    with pytest.raises(DDiTError, match="not a plain file name"):
        TrainingSettings(name=name)


def test_adapter_name_is_normalized():
    assert TrainingSettings(name=" flux\\Été v1.2 (b).SafeTensors ").name == "flux/Été v1.2 (b)"
