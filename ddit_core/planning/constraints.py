"""The table of rules by which the planner rejects a feature. For each feature, the first rule that applies counts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..ops.shapes import BASE_PATCH_SCALE, UPSCALE_FACTOR
from .budget import compute_budget
from .config import FEW_STEP_COUNT, ConditionLevel, ScheduleConfig
from .sigmas import SigmaSchedule
from .stages import count_refinement_evaluations, get_early_switch_sigmas, get_manual_patch_scales, get_min_short_side
from .types import DCT_UPSCALER, Constraint, Feature, Plan, SamplerKind, SamplingContext, Stage

# From this budget up, or up to this speed-up, full resolution alone scores as well on mini-FLUX.
FULL_RESOLUTION_MIN_BUDGET, FULL_RESOLUTION_MAX_SPEEDUP = 12, 2
MIN_LATE_SWITCH_STEPS = 4  # two low-resolution evaluations and two after them
MIN_REDRAW_SIGMA = 0.85  # img2img from this sigma up redraws the init latent's detail in any case
FEW_STEPS_REASON = f"a run of {FEW_STEP_COUNT} steps or fewer has none to spare"


@dataclass(frozen=True)
class Candidate:
    """What a rule can read. The rules for ALL and SKIPPING read only `config` and `context`."""

    config: ScheduleConfig
    context: SamplingContext
    budget: float = 0.0  # infinite if no step is skipped
    stages: tuple[Stage, ...] = ()
    plan: Plan = field(default_factory=Plan)
    fallback: Plan = field(default_factory=Plan)  # the plan without the feature

    @property
    def schedule(self) -> SigmaSchedule:
        return self.context.schedule

    @property
    def is_guarded(self) -> bool:
        return self.config.mode == "guarded"

    @property
    def is_budgeted(self) -> bool:
        """Whether the planner chooses the switch, and skips steps."""
        return self.config.is_automatic and self.budget < float("inf")

    @property
    def full_resolution_budget(self) -> float:
        return compute_budget(self.config, self.context)

    @property
    def min_side(self) -> float:
        return get_min_short_side(self.config, self.context) or self.context.profile.min_side

    @property
    def min_switch_sigma(self) -> float:
        return min(get_early_switch_sigmas(self.config, self.context).values())


def _budget_covers_baseline(c: Candidate) -> bool:
    can_skip = c.is_guarded and not find_constraint(Feature.SKIPPING, c)
    return can_skip and c.full_resolution_budget >= c.context.baseline_cost


def _has_small_speedup(c: Candidate, max_speedup: float) -> bool:
    has_large_budget = c.config.budget.evaluations >= FULL_RESOLUTION_MIN_BUDGET
    return c.is_budgeted and (has_large_budget or c.schedule.step_count <= max_speedup * c.budget)


def _has_too_few_low_resolution_steps(c: Candidate) -> bool:
    """Beside skipped steps, a single low-resolution step saves too little for another evaluation."""
    return c.is_guarded and sum(step.patch_scale != BASE_PATCH_SCALE for step in c.plan.steps) < 1 + c.is_budgeted


def _lacks_manual_patch_scale(c: Candidate) -> bool:
    requested = get_manual_patch_scales(c.config, c.context) if c.config.mode == "manual" else ()
    return not {*requested} <= {*c.context.min_sigmas, BASE_PATCH_SCALE}


def _has_no_late_switch(c: Candidate) -> bool:
    """Return whether there is no upscaler or 2p, or whether the paper's scheduler cannot use them."""
    context, is_deterministic = c.context, c.context.sampler.kind is SamplerKind.DETERMINISTIC
    if c.config.mode == "paper" and (c.schedule.may_be_distilled or not is_deterministic):
        return True
    is_disabled = c.config.limits.max_patch_scale < UPSCALE_FACTOR or context.get_constraint(Feature.LOW_RESOLUTION)
    return bool(is_disabled) or context.upscaler is DCT_UPSCALER or UPSCALE_FACTOR not in context.min_sigmas


def _has_too_few_steps_to_upscale(c: Candidate) -> bool:
    return c.is_budgeted and (c.schedule.step_count < MIN_LATE_SWITCH_STEPS or c.schedule.step_count <= c.budget)


def _is_too_small_to_upscale(c: Candidate) -> bool:
    layout, min_short_side = c.context.layout, get_min_short_side(c.config, c.context)
    factor = c.config.limits.min_late_switch_side_factor if layout.frame_count == 1 else 1
    return c.is_budgeted and not c.context.profile.is_large_enough(layout.shape, UPSCALE_FACTOR, min_short_side, factor)


def _is_upscale_not_worthwhile(c: Candidate) -> bool:
    """Return whether the stages lack a single switch from 2p to p, or save less than the upscaler costs."""
    if [stage.patch_scale for stage in c.stages] not in ([2, 1], [4, 2, 1]):
        return True
    saving = c.stages[-2].evaluation_count * (1 - c.context.profile.costs[UPSCALE_FACTOR])
    return saving <= c.plan.upscaler.cost + (c.plan.downscale_cost or 0)


def _is_early_switch(c: Candidate) -> bool:
    """Return whether a switch that the user has set is subject to the rules for the DCT."""
    if c.is_budgeted or c.config.mode == "paper":
        return False
    is_early = c.stages[-1].indices.start <= c.schedule.count_steps_above(c.context.min_sigmas[UPSCALE_FACTOR])
    return is_early or _exceeds_early_switch_condition(c)


def _exceeds_early_switch_condition(c: Candidate) -> bool:
    return c.is_guarded and c.context.image_conditions.level > c.config.limits.max_early_switch_condition


def _is_partial_run(c: Candidate) -> bool:
    redraws = c.context.image_conditions.has_init_latent and c.schedule.sigmas[0] >= MIN_REDRAW_SIGMA
    return not ((c.schedule.starts_from_noise or redraws) and c.schedule.ends_at_zero)


def _needs_vae_downscale(c: Candidate) -> bool:
    conditions = c.context.image_conditions
    is_conditioned = conditions.level > ConditionLevel.NONE or not c.schedule.starts_from_noise
    return is_conditioned and conditions.total_ratio > 0 and c.context.downscale_cost is None


def _cannot_shift_sigmas(c: Candidate) -> bool:
    is_fixed = bool(c.context.change_indices) or c.context.sampler.kind is SamplerKind.STOCHASTIC
    return c.schedule.may_be_distilled and (is_fixed or not c.schedule.starts_from_noise)


def _is_no_faster(c: Candidate) -> bool:
    """A late switch from noise also gives a better image, so only img2img must beat the fallback's speed."""
    is_img2img = c.config.is_automatic and not c.schedule.starts_from_noise
    return is_img2img and c.plan.compute_speedup(c.context) <= c.fallback.compute_speedup(c.context)


ALL, LOW_RESOLUTION, MAX_PATCH_SCALE, SKIPPING, LATE_SWITCH = Feature
# The feature, the predicate, and the reason: a format string of the Candidate `c` and the predicate's `result`.
RULES: list[tuple[Feature, Callable[[Candidate], object], str]] = [
    (ALL, lambda c: c.context.get_constraint(ALL), "{result.reason}"),
    (ALL, lambda c: c.is_guarded and c.schedule.step_count < c.config.limits.min_step_count, FEW_STEPS_REASON),
    (ALL, _budget_covers_baseline,
     "the preset may spend {c.full_resolution_budget:.3g}, which covers all {c.schedule.step_count} steps"),

    (SKIPPING, lambda c: c.config.mode == "paper" or not c.config.budget.evaluations, ""),
    (SKIPPING, lambda c: c.is_guarded and c.schedule.step_count <= FEW_STEP_COUNT, FEW_STEPS_REASON),
    (SKIPPING, lambda c: c.context.get_constraint(SKIPPING), "{result.reason}"),

    (LOW_RESOLUTION, lambda c: c.config.limits.max_patch_scale == BASE_PATCH_SCALE, ""),
    (LOW_RESOLUTION, lambda c: c.context.get_constraint(LOW_RESOLUTION), "{result.reason}"),
    (LOW_RESOLUTION, lambda c: _has_small_speedup(c, FULL_RESOLUTION_MAX_SPEEDUP),
     "this gain needs none, so the composition stays"),
    (LOW_RESOLUTION, _exceeds_early_switch_condition,
     "with this image condition, only fast, draft or a schedule uses them"),
    (LOW_RESOLUTION, lambda c: c.is_guarded and not get_early_switch_sigmas(c.config, c.context),
     "the image is too small, as they would see under {c.min_side:.0f} px"),
    (LOW_RESOLUTION, _has_too_few_low_resolution_steps,
     "too few steps are noisy enough for them (above {c.min_switch_sigma:.3f})"),
    (LOW_RESOLUTION, lambda c: not c.plan.uses_low_resolution and not _lacks_manual_patch_scale(c),
     "the manual schedule has none at these noise levels"),

    (MAX_PATCH_SCALE, lambda c: c.context.get_constraint(MAX_PATCH_SCALE), "{result.reason}"),
    (MAX_PATCH_SCALE, _lacks_manual_patch_scale, "the adapter lacks a size that the manual schedule names"),

    (LATE_SWITCH, _has_no_late_switch, ""),
    (LATE_SWITCH, _has_too_few_steps_to_upscale, ""),
    (LATE_SWITCH, lambda c: _has_small_speedup(c, c.config.limits.min_late_switch_speedup), ""),
    (LATE_SWITCH, _is_too_small_to_upscale, "the image is too small for {c.config.name} to draw it at half size"),
    (LATE_SWITCH, lambda c: c.is_budgeted and not count_refinement_evaluations(c.config, c.context, c.budget),
     "beside this model, upscaling by {c.context.upscaler.name} takes too long"),
    (LATE_SWITCH, _is_early_switch, ""),
    (LATE_SWITCH, _is_upscale_not_worthwhile, ""),
    (LATE_SWITCH, lambda c: c.context.image_conditions.level > c.config.limits.max_late_switch_condition,
     "with this image condition, only fast and draft keep them"),
    (LATE_SWITCH, _is_partial_run, "the run covers only a part of the denoising"),
    (LATE_SWITCH, _needs_vae_downscale, "only the VAE can downscale the input image"),
    (LATE_SWITCH, lambda c: c.context.sampler.kind is SamplerKind.EXTERNAL,
     "the {c.context.sampler.name} sampler cannot pause to upscale"),
    (LATE_SWITCH, lambda c: c.context.get_constraint(SKIPPING), "they last longer only if DDiT may skip steps"),
    (LATE_SWITCH, lambda c: c.context.profile.padded,
     "an adapter of the paper's form has no half-size image to upscale"),
    (LATE_SWITCH, _cannot_shift_sigmas, "a few-step model must keep to its own noise levels"),
    (LATE_SWITCH, _is_no_faster, ""),
]  # fmt: skip


def find_constraint(feature: Feature, candidate: Candidate) -> Constraint | None:
    """Return the constraint from the first rule for `feature` that applies to `candidate`, or None."""
    for rule_feature, predicate, reason in RULES:
        if rule_feature is feature and (result := predicate(candidate)):
            return Constraint(feature, reason.format(c=candidate, result=result))
    return None
