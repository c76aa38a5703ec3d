"""Reads lists of prompts: typed, from a file, or the default list."""

from pathlib import Path

from .errors import DDiTError
from .files import resolve_safe_path

DEFAULT_PROMPTS_PATH = Path(__file__).with_name("prompts.txt")
MAX_TEXT_LENGTH, MAX_PROMPT_LENGTH = 50_000_000, 20_000  # input limits in characters, far above real lists
MAX_PROMPT_COUNT = 1000  # that are used: each encoded prompt stays in RAM, at up to 8 MiB


def is_blank(text: str) -> bool:
    return not text.replace("\ufeff", "").strip()


def read_prompts(path: Path = DEFAULT_PROMPTS_PATH) -> str:
    """Return the text of the UTF-8 file at `path`. Raise DDiTError if it is unreadable or empty."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_LENGTH + 1)
    except UnicodeDecodeError as error:
        raise DDiTError(f"{path.name} is not UTF-8 text. Save it as UTF-8, with one prompt per line.") from error
    except OSError as error:
        raise DDiTError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    if not text.strip():
        raise DDiTError(f"{path.name} has no prompts. Write one per line.")
    return text


def find_prompt_file(text: str, directory: Path) -> Path | None:
    """Return the path in `directory` that `text` names, or None if `text` is not the name of a .txt file."""
    name = text.replace("\ufeff", "").strip().strip('"')
    is_filename = "\n" not in name and name.lower().endswith(".txt")
    return resolve_safe_path(directory, name, "prompt file") if is_filename else None


def load_prompt_text(text: str, directory: Path) -> str:
    """Return the content of the file in `directory` that `text` names, or else `text`."""
    return read_prompts(path) if (path := find_prompt_file(text, directory)) else text


def parse_prompts(text: str) -> list[str]:
    """Return the distinct lines of `text` that are not blank, with their whitespace normalized."""
    if len(text) > MAX_TEXT_LENGTH:
        raise DDiTError(f"The prompts are longer than {MAX_TEXT_LENGTH:,} characters. A thousand lines are plenty.")
    if "\0" in text:
        raise DDiTError("The prompts are not UTF-8 text. Save them as UTF-8, with one prompt per line.")
    lines = (" ".join(line.split()) for line in text.replace("\ufeff", "").splitlines())
    prompts = list(dict.fromkeys(filter(None, lines)))
    if len(longest := max(prompts, key=len, default="")) > MAX_PROMPT_LENGTH:
        limit = f"{MAX_PROMPT_LENGTH:,} characters"
        raise DDiTError(f"The prompt {longest[:40]!r}... is longer than {limit}. Use one per line.")
    return prompts
