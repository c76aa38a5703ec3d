"""The planner's input and output: a SamplingContext and a Plan. Both are immutable."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from ..ops.flow import SolverOrder
from ..ops.shapes import BASE_PATCH_SCALE, LatentLayout
from .config import ConditionLevel
from .profile import ModelProfile, compute_reference_cost_factor
from .sigmas import SigmaSchedule

MIN_SPEEDUP = 1.05  # a smaller one rounds to 1.0x on the screen
VAE_DOWNSCALE_COST_RATIO = 1.6  # over a VAE upscale, by FLOPs: it decodes at full size and encodes at half size


class Feature(Enum):
    """What a constraint disables. The value starts its message."""

    ALL = ""
    LOW_RESOLUTION = "no large patches: "
    MAX_PATCH_SCALE = "smaller patches than planned: "
    SKIPPING = "no steps are skipped: "
    LATE_SWITCH = "large patches end early: "


@dataclass(frozen=True)
class Constraint:
    feature: Feature
    reason: str  # for the user; a constraint with an empty one is not reported

    def __str__(self) -> str:
        return self.feature.value + self.reason


class UnsupportedStepError(Exception):
    """A model call cannot run at low resolution, for a reason that shows only inside that call."""


class SkipMode(Enum):
    """How the steps without an evaluation are taken."""

    NONE = auto()  # the user's sampler evaluates every step
    SOLVER = auto()  # sample_ddit replaces the sampler and forecasts them
    PREDICT_NOISE = auto()  # the sampler runs, and a PREDICT_NOISE wrapper returns forecasts
    SIGMA_SUBSET = auto()  # they are removed from the sampler's sigmas


class SamplerKind(Enum):
    """The value is the skip mode that the kind supports."""

    DETERMINISTIC = SkipMode.SOLVER  # one of ComfyUI's
    STOCHASTIC = SkipMode.SIGMA_SUBSET  # one of ComfyUI's ancestral or SDE samplers
    EXTERNAL = SkipMode.PREDICT_NOISE  # CFG++, or another pack's


@dataclass(frozen=True)
class SamplerInfo:
    name: str
    kind: SamplerKind
    order: SolverOrder = SolverOrder.FIRST
    calls_per_step: int = 1
    constraint: Constraint | None = None


@dataclass(frozen=True)
class ImageConditionInfo:
    """The images that condition a run. Each ratio is relative to the size of the sampled latent."""

    level: ConditionLevel = ConditionLevel.NONE
    reference_ratio: float = 0.0
    has_init_latent: bool = False  # img2img or inpainting
    total_ratio: float = 0.0  # of all condition latents and the init latent


@dataclass(frozen=True)
class UpscalerInfo:
    name: str  # as on the screen
    cost: float = 0.0  # in full-resolution evaluations


DCT_UPSCALER, VAE_UPSCALER_NAME = UpscalerInfo("the DCT"), "the VAE"


@dataclass(frozen=True)
class SamplingContext:
    """Everything that a plan depends on, besides the user's ScheduleConfig."""

    schedule: SigmaSchedule
    sampler: SamplerInfo
    profile: ModelProfile
    layout: LatentLayout
    min_sigmas: dict[int, float]  # by each available large patch scale
    change_indices: frozenset[int] = frozenset()  # the steps on which a prompt, ControlNet or effect starts or ends
    image_conditions: ImageConditionInfo = field(default_factory=ImageConditionInfo)
    adapter_min_sigma: float = 0.0  # the lowest sigma that the adapter was trained on
    upscaler: UpscalerInfo = DCT_UPSCALER  # the best available
    downscale_cost: float | None = None  # of downscaling the condition images through the VAE, if there are both
    constraints: tuple[Constraint, ...] = ()

    def get_constraint(self, feature: Feature) -> Constraint | None:
        return next((constraint for constraint in self.constraints if constraint.feature is feature), None)

    def with_upscalers(self, learned_upscaler: UpscalerInfo | None, vae_cost: float | None) -> "SamplingContext":
        """Return a copy that prefers `learned_upscaler` to the VAE. `vae_cost` is for a run without references."""
        if vae_cost is None:
            return replace(self, upscaler=learned_upscaler or DCT_UPSCALER, downscale_cost=None)
        conditions = self.image_conditions
        vae_cost *= 1 / compute_reference_cost_factor(conditions.reference_ratio)
        downscale_cost = vae_cost * (VAE_DOWNSCALE_COST_RATIO * conditions.total_ratio)
        upscaler = learned_upscaler or UpscalerInfo(VAE_UPSCALER_NAME, vae_cost)
        return replace(self, upscaler=upscaler, downscale_cost=downscale_cost if conditions.total_ratio else None)

    @property
    def baseline_cost(self) -> int:
        """The model calls of the user's sampler, which never evaluates at sigma 0. Only SOLVER saves extra calls."""
        calls, schedule = self.sampler.calls_per_step, self.schedule
        return max(schedule.step_count, calls * schedule.step_count - schedule.ends_at_zero * calls * (calls - 1) // 2)


@dataclass(frozen=True)
class Stage:
    """Consecutive steps with one patch scale."""

    patch_scale: int
    indices: range
    reason: str  # why no larger patch scale is used
    evaluation_count: int = 0  # 0 until it is allocated


@dataclass(frozen=True)
class Step:
    index: int
    sigma: float
    sigma_next: float
    velocity_sigma: float  # an Euler step on the velocity at this sigma equals the user's sampler
    patch_scale: int
    evaluate: bool
    upscale: bool  # the upscaler is applied before this step
    reset_history: bool  # the conditioning changes on this step
    reason: str


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...] = ()
    skip_mode: SkipMode = SkipMode.NONE
    upscaler: UpscalerInfo = DCT_UPSCALER
    downscale_cost: float | None = None  # None if the DCT downscales the condition images
    has_shifted_sigmas: bool = False  # the low-resolution latent, and not x, is at the user's sigmas
    constraints: tuple[Constraint, ...] = ()  # why it is not faster

    @cached_property
    def evaluation_indices(self) -> tuple[int, ...]:
        return tuple(step.index for step in self.steps if step.evaluate)

    @cached_property
    def upscale_index(self) -> int | None:
        return next((step.index for step in self.steps if step.upscale), None)

    @property
    def uses_low_resolution(self) -> bool:
        return any(step.patch_scale != BASE_PATCH_SCALE for step in self.steps)

    @property
    def is_baseline(self) -> bool:
        return self.skip_mode is SkipMode.NONE and not self.uses_low_resolution

    def compute_cost(self, context: SamplingContext) -> float:
        """Return the cost in full-resolution evaluations, with the upscaler and the VAE's downscaling."""
        evaluation_cost = sum(context.profile.costs[step.patch_scale] for step in self.steps if step.evaluate)
        return evaluation_cost + self.upscaler.cost + (self.downscale_cost or 0)

    def compute_speedup(self, context: SamplingContext) -> float:
        baseline_cost = context.baseline_cost if self.skip_mode is SkipMode.SOLVER else len(self.steps)
        return 1.0 if self.is_baseline else baseline_cost / self.compute_cost(context)
