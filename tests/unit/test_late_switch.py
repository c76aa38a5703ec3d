"""Plans with a late switch, which needs a better upscaler than the DCT."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddit_core.ops.flow import SolverOrder
from ddit_core.ops.resampler import DCTResampler
from ddit_core.ops.shapes import LatentLayout
from ddit_core.planning.config import PRESETS, ConditionLevel
from ddit_core.planning.planner import create_plan
from ddit_core.planning.profile import ModelProfile, PowerSpectrum
from ddit_core.planning.types import DCT_UPSCALER, Constraint, Feature, ImageConditionInfo, UpscalerInfo

from .simulation import EULER, EXTERNAL, SIGMAS, STOCHASTIC, build_context, create_config

VAE_UPSCALER = UpscalerInfo("the VAE", 0.3)
FLUX_PROFILE = ModelProfile(PowerSpectrum(203.6, 1.92), {1: 1.0, 2: 0.29, 4: 0.15})


def build_flux_context(sigmas=50, shape=(128, 128), shift=3.16, frame_count=1, upscaler=VAE_UPSCALER, **fields):
    layout, min_sigmas = LatentLayout(shape, frame_count), FLUX_PROFILE.compute_min_sigmas(shape)
    return build_context(
        sigmas, shift, profile=FLUX_PROFILE, layout=layout, min_sigmas=min_sigmas, upscaler=upscaler, **fields
    )


def get_stage_starts(plan):
    """Return the indices of the steps on which a patch scale starts."""
    scales = [step.patch_scale for step in plan.steps]
    return [index for index, scale in enumerate(scales) if index == 0 or scale != scales[index - 1]]


@pytest.mark.parametrize(
    ("name", "speedups"),
    [
        ("balanced", {50: 5.5, 8: 1.33, 4: 1}),
        ("fast", {50: 9, 8: 1.9, 4: 1.35}),
        ("draft", {50: 12, 8: 2.3, 4: 1.8}),
    ],
)
def test_preset_speedups(name, speedups):
    for step_count, speedup in speedups.items():
        context = build_flux_context(step_count)
        assert speedup <= create_plan(PRESETS[name], context).compute_speedup(context) < 1.1 * speedup


@given(
    st.integers(1, 100),
    st.tuples(st.integers(8, 300), st.integers(8, 300)),
    st.floats(1, 12),
    st.floats(0, 5),
    st.sampled_from([EULER, STOCHASTIC]),
    st.sampled_from([1, 21]),
)
def test_plans_are_valid_and_within_conservative_limits(step_count, shape, shift, vae_cost, sampler, frame_count):
    context = build_flux_context(step_count, shape, shift, frame_count, UpscalerInfo("the VAE", vae_cost))
    context = replace(context, sampler=sampler)
    for config in filter(None, PRESETS.values()):
        plan, is_conservative = create_plan(config, context), config.name in ("balanced", "quality")
        stage_starts, sigmas = get_stage_starts(plan), [step.sigma for step in plan.steps] + [plan.steps[-1].sigma_next]
        switch_sigma = context.schedule.sigmas[stage_starts[-1]]
        assert set(stage_starts) <= set(plan.evaluation_indices)
        assert sigmas == sorted(set(sigmas), reverse=True)
        if plan.upscale_index is None:
            assert switch_sigma >= 0.96 or not is_conservative
            continue
        dct_plan = create_plan(config, replace(context, upscaler=DCT_UPSCALER))
        low_resolution_count = plan.evaluation_indices.index(plan.upscale_index)
        assert plan.compute_cost(context) < dct_plan.compute_cost(context) + 1
        assert low_resolution_count * 0.71 > vae_cost
        if is_conservative:
            height, width = (8 * side for side in DCTResampler(shape, 2).low_resolution_shape)
            assert switch_sigma >= 0.85 and len(plan.evaluation_indices) - low_resolution_count >= 6
            assert min(height, width) >= 352 if frame_count > 1 else height * width >= 480**2


@pytest.mark.parametrize(("side", "is_late_switch"), [(896, False), (960, True), (2048, True), (4096, True)])
def test_balanced_switches_late_from_960_px(side, is_late_switch):
    plan = create_plan(PRESETS["balanced"], build_flux_context(28, (side // 8, side // 8)))
    assert (plan.upscale_index is not None) == is_late_switch


@pytest.mark.parametrize("step_count", [4, 6, 8, 11])
def test_distilled_model_receives_only_the_users_sigmas(step_count):
    context = build_flux_context(step_count, (90, 134))
    plan = create_plan(PRESETS["draft"], context)
    assert plan.upscale_index
    for step in (plan.steps[index] for index in plan.evaluation_indices):
        model_sigma = DCTResampler(context.layout.shape, step.patch_scale).shift_sigma(torch.tensor(step.sigma))
        assert model_sigma == pytest.approx(context.schedule.sigmas[step.index], abs=1e-6)


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (build_flux_context(image_conditions=ImageConditionInfo(ConditionLevel.ANY, total_ratio=1)), "only the VAE"),
        (build_flux_context(SIGMAS[:30]), "only a part"),
        (build_flux_context(sampler=EXTERNAL), "external sampler"),
        (build_flux_context(constraints=(Constraint(Feature.SKIPPING, "a cache"),)), "may skip steps"),
        (build_flux_context(upscaler=UpscalerInfo("the VAE", 2.5)), "takes too long"),
    ],
)
def test_rejected_late_switch_keeps_the_dct_plan_and_gives_the_reason(context, reason):
    plan = create_plan(PRESETS["draft"], context)
    assert plan.steps == create_plan(PRESETS["draft"], replace(context, upscaler=DCT_UPSCALER)).steps
    assert plan.upscaler is DCT_UPSCALER and reason in str(plan.constraints[-1])


def test_custom_switch_is_upscaled_only_below_the_models_min_sigma():
    configs = [
        create_config(budget=6, floor_2p=0.6),
        create_config(budget=6, floor_2p=0.95),
        create_config(mode="manual", budget=0, manual="10x4p, 20x2p, 20xp"),
    ]
    context = build_flux_context()
    plans = [create_plan(config, context) for config in configs]
    assert [plan.upscale_index for plan in plans] == [34, None, 30]
    assert plans[0].compute_cost(context) <= 6


def test_safe_floors_clamp_min_sigma_without_an_upscaler():
    config = create_config(budget=6, floor_2p=0.6, safe_floors=True)
    plans = [create_plan(config, build_flux_context(upscaler=upscaler)) for upscaler in (VAE_UPSCALER, DCT_UPSCALER)]
    assert [get_stage_starts(plan)[-1] for plan in plans] == [34, 11]


def test_manual_schedule_with_growing_patches_is_planned_without_a_late_switch():
    """Shifted for 2p, sigma 0.5 equals the sigma before it, and a multistep solver divides by the step size."""
    context = build_flux_context([1, 2 / 3, 0.5, 0.25, 0], sampler=replace(EULER, order=SolverOrder.SECOND_LOG_SIGMA))
    plan = create_plan(create_config(mode="manual", budget=0, manual="2xp, 1x2p, 1xp"), context)
    assert [step.patch_scale for step in plan.steps] == [1, 1, 2, 1] and plan.upscale_index is None
