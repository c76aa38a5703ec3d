"""The trainer's settings, and the training config by which checkpoints and adapters identify their run."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..adapter.config import ADAPTER_SUFFIX, FORMS, MAX_RANK
from ..utils.errors import DDiTError
from ..utils.options import choice_field, number_field, plain_field, validate_fields

type TrainingConfig = dict[str, Any]  # everything that a run's result depends on, under its stored keys

MUTABLE_SETTINGS = ("name", "checkpoint_every", "gradient_checkpointing", "lifter_steps")  # may change on resuming
LEGACY_DEFAULTS = {"guidance": 3.5, "lifter_steps": 0}  # the values of releases that did not store these keys
# A file name that Windows accepts too, which excludes its device names.
FILENAME_PATTERN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w([\w .()+-]{0,98}[\w)])?", re.IGNORECASE)


@dataclass(frozen=True)
class TrainingSettings:
    """Each field is a node input, a command option and a stored key. Never rename one, and add new ones last."""

    width: int = number_field(
        1024, 64, 4096, "The width that you usually sample at. Other aspect ratios are mixed in.", 16
    )
    height: int = number_field(1024, 64, 4096, "The height that you usually sample at. Smaller trains faster.", 16)
    steps: int = number_field(2000, 1, 1_000_000, "Optimizer steps. Fewer is faster; more comes closer to stock.")
    name: str = plain_field(
        "my-adapter", "The file to write in the ddit model folder. A stopped run of this name resumes."
    )
    form: str = choice_field(
        FORMS, "matched starts equal to built-in. paper is the published form and starts as noise."
    )
    sizes: str = choice_field(
        ("auto", "2p", "2p and 4p"), "auto trains the sizes that the presets would use. 2p alone is faster."
    )
    rank: int = number_field(32, 1, MAX_RANK, "The LoRA rank. Lower is smaller and a little faster.")
    residual: bool = plain_field(True, "The paper's linear layer around the blocks. It costs almost no time.")
    all_noise_levels: bool = plain_field(
        False, "Train below the floors too, as the paper scheduler needs. Off is faster."
    )
    floor_2p: float = number_field(
        0.0, 0, 0.99, "Train 2p down to this sigma; 0 is the model's floor. Lower samples faster.", 0.01
    )
    floor_4p: float = number_field(
        0.0, 0, 0.99, "Train 4p down to this sigma; 0 is the model's floor. Lower samples faster.", 0.01
    )
    cfg: float = number_field(
        0.0, 0, 30, "CFG of the training trajectories; 0 is the model's usual one. 1 is fastest.", 0.1
    )
    frames: int = number_field(17, 1, 241, "Video frames per training clip. Image models ignore it. Fewer is faster.")
    batch_size: int = number_field(4, 1, 256, "Samples per step and process. Smaller needs less memory and time.")
    optimizer: str = choice_field(("prodigy", "adamw"), "prodigy finds its own learning rate. adamw needs less memory.")
    learning_rate: float = number_field(0.0, 0, 10, "0 is 1 for prodigy and 0.0001 for adamw. Lower is safer.", 0.0001)
    reuse: int = number_field(4, 1, 100, "How often each of the model's evaluations is trained on. Higher is faster.")
    seed: int = number_field(0, 0, 2**32 - 1, "Fixes the data and the starting weights.")
    gradient_checkpointing: bool = plain_field(True, "Recompute blocks to save memory. Off is faster if they fit.")
    cache_mb: int = number_field(
        2048, 1, 262_144, "RAM for the model's evaluations, in MiB. More mixes the data better."
    )
    checkpoint_every: int = number_field(100, 1, 100_000, "Steps between checkpoints: the most that a crash loses.")
    lifter_steps: int = number_field(3000, 1, 1_000_000, "With a VAE: the latent upscaler's steps. Fewer is faster.")
    guidance: float = number_field(
        3.5, 0, 100, "The FluxGuidance that you sample with. Wan and schnell ignore it.", 0.1
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        parts = re.split(r"[/\\]", re.sub(f"(?i){re.escape(ADAPTER_SUFFIX)}$", "", self.name.strip()))
        if len(parts) > 8 or not all(map(FILENAME_PATTERN.fullmatch, parts)):
            raise DDiTError(
                f"The name {self.name[:120]!r} is not a plain file name inside the ddit folder. "
                "Use up to 100 letters, digits, spaces, dots, - and _, with / for a subfolder."
            )
        object.__setattr__(self, "name", "/".join(parts))


def build_training_config(settings: TrainingSettings, prompts: Sequence[str], **entries: Any) -> TrainingConfig:
    """Return `settings` without MUTABLE_SETTINGS, updated with `entries` and a hash of `prompts`."""
    config = {name: value for name, value in asdict(settings).items() if name not in MUTABLE_SETTINGS}
    return config | entries | {"prompts": hashlib.sha256("\n".join(prompts).encode()).hexdigest()[:12]}


def describe_differences(stored: TrainingConfig, current: TrainingConfig) -> str:
    """Return the entries of `stored` that differ in `current`, as text. A key that either lacks is ignored."""
    changed = {key: value for key, value in (LEGACY_DEFAULTS | stored).items() if current.get(key, value) != value}
    return "; ".join("other prompts" if key == "prompts" else f"{key} was {value}" for key, value in changed.items())
