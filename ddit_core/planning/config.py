"""The settings that users choose: a preset, or the inputs of DDiT Schedule."""

import re
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from ..ops.shapes import BASE_PATCH_SCALE, LARGE_PATCH_SCALES, PATCH_SCALES, format_patch_scale
from ..utils.errors import DDiTError
from ..utils.options import validate_value

MODES = ("guarded", "paper", "manual")
PAPER_THRESHOLD = 0.001  # tau in the DDiT paper
FEW_STEP_COUNT = 6  # up to this many steps, skipping one costs visible quality
MAX_BUDGET, MAX_MANUAL_LENGTH = 200, 10_000  # input limits, far above any useful value
FRONT_LOAD_RANGE, LAST_GAP_RANGE = (1.0, 4.0), (0.1, 1.5)

type ManualStages = tuple[tuple[int, int], ...]  # step count and patch scale


class ConditionLevel(IntEnum):
    """Image conditions, by increasing risk at low resolution."""

    NONE = 0
    REFERENCE = 1
    ANY = 2  # such as a start frame, or Fill's concatenated image


@dataclass(frozen=True)
class BudgetPolicy:
    """The maximum cost from sigma 1 to 0, in full-resolution evaluations."""

    evaluations: float = 11.0  # 0 evaluates every step
    late_switch_evaluations: float = 0.0  # if not 0, it replaces `evaluations` in a plan with a late switch
    max_baseline_fraction: float = 1.0  # of the baseline's cost
    short_run_base: float = 0.0  # if not 0, a late-switch plan costs at most this plus SHORT_RUN_SLOPE per step


@dataclass(frozen=True)
class QualityLimits:
    max_patch_scale: int = max(PATCH_SCALES)
    min_step_count: int = FEW_STEP_COUNT + 1  # a shorter run is not accelerated
    min_video_side_factor: float = 0.0  # times ModelProfile.min_video_side
    min_early_switch_sigma: float = 0.0
    max_early_switch_condition: ConditionLevel = ConditionLevel.ANY
    min_late_switch_sigma: float = 0.0
    max_late_switch_condition: ConditionLevel = ConditionLevel.ANY
    min_late_switch_side_factor: float = 1.0  # times ModelProfile.min_side, for images
    min_late_switch_speedup: float = 2.0  # up to it, skipped steps alone do as well on mini-FLUX
    min_refinement_evaluations: int = 1  # at full resolution, after a late switch


# docs/method.md says which of these come from published results on real weights, and which from the mini models.
CONSERVATIVE_LIMITS = QualityLimits(
    min_video_side_factor=1,
    min_early_switch_sigma=0.96,  # a DCT switch below it is reported to distort small lettering
    max_early_switch_condition=ConditionLevel.NONE,
    min_late_switch_sigma=0.85,
    max_late_switch_condition=ConditionLevel.REFERENCE,
    min_late_switch_side_factor=1.875,  # 480 px
    min_refinement_evaluations=6,
)
AGGRESSIVE_LIMITS = QualityLimits(min_step_count=1, min_late_switch_speedup=0)


@dataclass(frozen=True)
class ScheduleConfig:
    """DDiT Schedule's tooltips describe the fields. `with_inputs` maps its public input names to them."""

    name: str = "guarded"
    budget: BudgetPolicy = field(default_factory=BudgetPolicy)
    limits: QualityLimits = field(default_factory=QualityLimits)
    mode: str = "guarded"
    threshold: float = 0.0  # only `paper` mode reads it, and 0 there is PAPER_THRESHOLD
    quantile: float | None = 0.4  # None takes the mean
    order: int = 3
    min_sigmas: dict[int, float] = field(default_factory=dict)  # by patch scale; they replace the model's
    clamp_min_sigmas: bool = False  # without a late switch, `min_sigmas` are no lower than the model's
    manual: ManualStages = ()
    front_load: float = 2.0  # evaluations are evenly spaced in this root of the progress
    last_gap: float = 0.35  # from the last evaluation to the end, in such spacings
    pinned: bool = False  # disables the error controller

    def __post_init__(self) -> None:
        validate_value("mode", self.mode, {"options": MODES})
        validate_value("order", self.order, {"options": (1, 2, 3)})
        if self.mode == "manual" and not self.manual:
            raise DDiTError("The manual schedule has no steps. Write it like '16x4p, 16x2p, 18xp'.")
        for name, value, minimum, maximum in [
            ("budget", self.budget.evaluations, 0, MAX_BUDGET),
            ("threshold", self.threshold, 0, 1000),
            ("front_load", self.front_load, *FRONT_LOAD_RANGE),
            ("last_gap", self.last_gap, *LAST_GAP_RANGE),
            ("quantile", self.quantile or 0, 0, 1),
            *((f"floor_{format_patch_scale(scale)}", sigma, 0, 1) for scale, sigma in self.min_sigmas.items()),
        ]:
            validate_value(name, value, {"min": minimum, "max": maximum})

    def with_inputs(self, **inputs: Any) -> "ScheduleConfig":
        """Return a copy with `inputs` applied. Their keys are DDiT Schedule's input names, or `pinned`."""
        min_sigmas = {scale: inputs.pop(f"floor_{format_patch_scale(scale)}", 0) for scale in LARGE_PATCH_SCALES}
        inputs["min_sigmas"] = self.min_sigmas | {scale: sigma for scale, sigma in min_sigmas.items() if sigma}
        inputs["clamp_min_sigmas"] = inputs.pop("safe_floors", self.clamp_min_sigmas)
        if "manual" in inputs:
            inputs["manual"] = parse_manual(inputs["manual"]) if inputs.get("mode", self.mode) == "manual" else ()
        if inputs.get("quantile", 0) < 0:
            inputs["quantile"] = None
        if "budget" in inputs:
            inputs["budget"] = replace(self.budget, evaluations=inputs["budget"], late_switch_evaluations=0.0)
        return replace(self, **inputs)

    @property
    def is_automatic(self) -> bool:
        """Whether the planner, and not the user, chooses where each patch scale ends."""
        return self.mode == "guarded" and not self.min_sigmas


# The budgets were tuned on mini-FLUX at CFG 3.
PRESETS: dict[str, ScheduleConfig | None] = {
    "balanced": ScheduleConfig("balanced", BudgetPolicy(11, 9.05, 0.75), CONSERVATIVE_LIMITS),
    "quality": ScheduleConfig("quality", BudgetPolicy(18), CONSERVATIVE_LIMITS),
    "fast": ScheduleConfig("fast", BudgetPolicy(7, 5.5, 0.625, 1.7), AGGRESSIVE_LIMITS),
    "draft": ScheduleConfig("draft", BudgetPolicy(5, 4.05, 0.625, 1), AGGRESSIVE_LIMITS),
    "faithful": ScheduleConfig("faithful", BudgetPolicy(14), QualityLimits(max_patch_scale=BASE_PATCH_SCALE)),
    "off": None,
}


def parse_manual(text: str) -> ManualStages:
    """Return the stages in `text`, such as '16x4p, 16x2p, 18xp'. Case, spaces and the separator do not matter."""
    if len(text) > MAX_MANUAL_LENGTH:
        raise DDiTError(f"The manual schedule is longer than {MAX_MANUAL_LENGTH} characters.")
    stages = []
    for entry in filter(None, map(str.strip, re.split(r"[,;\r\n]|(?<=p)\s", text.lower().replace("\ufeff", "")))):
        match = re.fullmatch(r"(\d{1,6})\s*[x×*]\s*(\d?)\s*p", entry)
        if match is None or (patch_scale := int(match[2] or 1)) not in PATCH_SCALES:
            raise DDiTError(
                f"Cannot read {entry[:40]!r} in the manual schedule. Write steps x size, such as "
                f"'16x4p, 16x2p, 18xp'. The sizes are {', '.join(map(format_patch_scale, PATCH_SCALES))}."
            )
        if step_count := int(match[1]):
            stages.append((step_count, patch_scale))
    return tuple(stages)
