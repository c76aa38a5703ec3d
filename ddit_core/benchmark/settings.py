"""The settings and the cases that every contender samples."""

from dataclasses import dataclass

from ..utils.errors import DDiTError
from ..utils.options import number_field, plain_field, validate_fields
from ..utils.prompts import MAX_PROMPT_COUNT, parse_prompts

EXTRA_SCORES = ("fid", "clip", "image_reward")
SECOND_SEED_OFFSET = 1_000_000  # above MAX_PROMPT_COUNT, so that the two sets of seeds are disjoint


@dataclass(frozen=True)
class CompareSettings:
    """The fields are node inputs, command options and keys in report.json. Saved workflows rely on their order."""

    count: int = number_field(
        8, 1, MAX_PROMPT_COUNT, "How many images. Prompts repeat with new seeds. Fewer is faster."
    )
    width: int = number_field(1024, 16, 8192, "Of each image. Smaller is faster.", 16)
    height: int = number_field(1024, 16, 8192, "Of each image. Smaller is faster.", 16)
    frames: int = number_field(1, 1, 1001, "Of each clip. Leave it at 1 for images.")
    seed: int = number_field(2027, 0, 2**63, "The first image's. Each further one takes the next.")
    steps: int = number_field(50, 1, 1000, "Stock's steps. Speed-ups are measured against these.")
    cfg: float = number_field(1.0, 0, 100, "How strongly to follow the prompt. 1 is twice as fast.", 0.1)
    sampler_name: str = plain_field("euler", "Stock's sampler.")
    scheduler: str = plain_field("simple", "How the steps are spaced.")
    negative: str = plain_field("", "The negative prompt, for every image.")

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True)
class Case:
    prompt: str
    seed: int

    def with_second_seed(self) -> "Case":
        """Return the case for the baseline's second set of images, which is the target of the excess distance."""
        return Case(self.prompt, self.seed + SECOND_SEED_OFFSET)


WARMUP_CASE = Case("two striped red rings on wavy navy", 0)


def create_cases(text: str, settings: CompareSettings) -> list[Case]:
    """Return `settings.count` cases with consecutive seeds, cycling through the prompts in `text`."""
    if not (prompts := parse_prompts(text)):
        raise DDiTError("There are no prompts. Write one per line.")
    return [Case(prompts[index % len(prompts)], settings.seed + index) for index in range(settings.count)]
