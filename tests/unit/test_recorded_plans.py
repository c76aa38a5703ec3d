"""The planner against recorded plans. After an intended change, run this module to record them again."""

from dataclasses import replace
from pathlib import Path

from ddit_core.ops.flow import SolverOrder
from ddit_core.ops.shapes import LatentLayout
from ddit_core.planning.config import PRESETS, ConditionLevel, ScheduleConfig
from ddit_core.planning.planner import create_plan
from ddit_core.planning.profile import ModelProfile, PowerSpectrum
from ddit_core.planning.sigmas import SigmaSchedule
from ddit_core.planning.types import (
    Constraint,
    Feature,
    ImageConditionInfo,
    SamplerInfo,
    SamplerKind,
    SamplingContext,
    UpscalerInfo,
)

from .plan_grid import CONFIGS, MODELS, PlanCase, sample_plan_cases

RECORDED_PLANS = Path(__file__).with_name("stored") / "plans.txt"
SAMPLERS = {
    "euler": SamplerInfo("euler", SamplerKind.DETERMINISTIC),
    "heun": SamplerInfo("heun", SamplerKind.DETERMINISTIC, SolverOrder.SECOND, 2),
    "res_multistep": SamplerInfo("res_multistep", SamplerKind.DETERMINISTIC, SolverOrder.SECOND_LOG_SIGMA),
    "euler_ancestral": SamplerInfo("euler_ancestral", SamplerKind.STOCHASTIC),
    "external": SamplerInfo("external", SamplerKind.EXTERNAL),
}
CONDITIONS = {
    "none": ImageConditionInfo(),
    "reference": ImageConditionInfo(ConditionLevel.REFERENCE, reference_ratio=1, total_ratio=1),
    "start_frame": ImageConditionInfo(ConditionLevel.ANY, total_ratio=1),
    "inpaint": ImageConditionInfo(has_init_latent=True, total_ratio=1),
}
CONSTRAINTS = {"cache": Feature.SKIPPING, "no_low_resolution": Feature.LOW_RESOLUTION}


def build_inputs(case):
    """Return the ScheduleConfig and the SamplingContext of `case`."""
    inputs, conditions = CONFIGS[case.config], CONDITIONS[case.condition]
    spectrum, (cost_2p, cost_4p), shift, _, frame_count = MODELS[case.model]
    if case.sigma_range == "img2img" and not conditions.has_init_latent:
        conditions = replace(conditions, has_init_latent=True, total_ratio=conditions.total_ratio + 1)
    profile = ModelProfile(
        PowerSpectrum(*spectrum), {1: 1.0, 2: cost_2p, 4: cost_4p}, padded=case.extra == "paper_form"
    )
    min_sigmas = profile.compute_min_sigmas(case.shape)
    context = SamplingContext(
        SigmaSchedule(case.sigmas, shift),
        SAMPLERS[case.sampler],
        profile.with_references(conditions.reference_ratio),
        LatentLayout(case.shape, frame_count),
        {2: min_sigmas[2]} if case.extra == "only_2p" else min_sigmas,
        change_indices=frozenset(range(3, case.step_count, 7) if case.extra == "changes" else ()),
        image_conditions=conditions,
        constraints=(Constraint(CONSTRAINTS[case.extra], case.extra),) if case.extra in CONSTRAINTS else (),
    )
    config = PRESETS[inputs] if isinstance(inputs, str) else ScheduleConfig().with_inputs(**inputs)
    return config, context.with_upscalers(
        UpscalerInfo("learned") if "learned" in case.upscaler else None, case.vae_cost
    )


def format_step(step):
    return "^" * step.upscale + (str(step.patch_scale) if step.evaluate else {1: ".", 2: "h", 4: "q"}[step.patch_scale])


def format_plan(case):
    """Return one line. A digit is an evaluation's patch scale, `q`, `h` and `.` are skipped steps, and `^` upscales."""
    config, context = build_inputs(case)
    plan = create_plan(config, context)
    totals = f"{plan.compute_cost(context):.3f} {sum(step.sigma for step in plan.steps):.3f}"
    details = [plan.skip_mode.name, totals, *(constraint.feature.name for constraint in plan.constraints)]
    return f"{case}: {''.join(map(format_step, plan.steps))} {' '.join(details)}"


def format_plans():
    return list(map(format_plan, sample_plan_cases(2000)))


def test_plans_equal_the_recorded_ones():
    assert format_plans() == RECORDED_PLANS.read_text("utf-8").splitlines()


def test_user_defined_late_switch_counts_the_vae_within_the_budget():
    config, context = build_inputs(
        PlanCase("floor=0.6", "flux", (64, 64), 12, "euler", "reference", "full", "slow_vae", "none")
    )
    plan = create_plan(config, context)
    assert plan.upscale_index and plan.compute_cost(context) <= config.budget.evaluations


if __name__ == "__main__":
    RECORDED_PLANS.write_text("\n".join([*format_plans(), ""]), "utf-8")
