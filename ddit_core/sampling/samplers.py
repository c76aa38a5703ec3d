"""Classifies ComfyUI's samplers by what they do between model calls."""

from typing import Any

import comfy.samplers

from ..ops.flow import SolverOrder
from ..planning.types import Constraint, Feature, SamplerInfo, SamplerKind

DETERMINISTIC_SAMPLERS = {  # by solver order and model calls per step
    (SolverOrder.FIRST, 1): "euler ddim",
    (SolverOrder.SECOND, 1): "lms ab3 ipndm ipndm_v deis gradient_estimation uni_pc uni_pc_bh2",
    (SolverOrder.SECOND, 2): "heun dpm_2 exp_heun_2_x0",
    (SolverOrder.SECOND, 3): "heunpp2",
    (SolverOrder.SECOND_LOG_SIGMA, 1): "res_multistep dpmpp_2m",
}
STOCHASTIC_SAMPLERS = {  # by noise draws per step; 0 for those that read a Brownian tree
    0: """dpmpp_sde dpmpp_sde_gpu dpmpp_2m_sde dpmpp_2m_sde_gpu dpmpp_2m_sde_heun dpmpp_2m_sde_heun_gpu dpmpp_3m_sde
        dpmpp_3m_sde_gpu""",
    1: "euler_ancestral dpm_2_ancestral dpmpp_2s_ancestral er_sde sa_solver sa_solver_pece",
    2: "seeds_2 exp_heun_2_x0_sde",
    3: "seeds_3",
}
EXTERNAL_SAMPLERS = {  # they run their own loop; by the feature that they disable, and the reason
    (None, ""): "euler_cfg_pp cfgpp_ud10_ab",
    (Feature.SKIPPING, "adds noise, and fewer of its steps give another look"): "lcm euler_ancestral_cfg_pp",
    (Feature.ALL, "picks its own steps"): "dpm_fast dpm_adaptive",
    (Feature.ALL, "draws the video a few frames at a time"): "ar_video",
    (Feature.ALL, "does not keep to a flow model's noise levels"): """ddpm dpmpp_2m_cfg_pp dpmpp_2s_ancestral_cfg_pp
        gradient_estimation_cfg_pp res_multistep_cfg_pp res_multistep_ancestral res_multistep_ancestral_cfg_pp""",
}
NOISE_DRAWS_PER_STEP = {name: count for count, names in STOCHASTIC_SAMPLERS.items() for name in names.split()}


def find_sampler(name: str) -> SamplerInfo | None:
    """Return the ComfyUI sampler `name` with its default options, or None. The name may be its node's or function's."""

    def is_listed(names: str) -> bool:
        return name.removeprefix("sampler").replace("_", "") in names.replace("_", "").split()

    for (order, calls_per_step), names in DETERMINISTIC_SAMPLERS.items():
        if is_listed(names):
            return SamplerInfo(name, SamplerKind.DETERMINISTIC, order, calls_per_step)
    for (feature, reason), names in EXTERNAL_SAMPLERS.items():
        if is_listed(names):
            constraint = feature and Constraint(feature, f"the {name} sampler {reason}")
            return SamplerInfo(name, SamplerKind.EXTERNAL, constraint=constraint)
    return SamplerInfo(name, SamplerKind.STOCHASTIC) if name in NOISE_DRAWS_PER_STEP else None


def get_sampler_info(name: str) -> SamplerInfo:
    """Return the sampler `name`. One that is not listed runs its own loop."""
    return find_sampler(name) or SamplerInfo(name, SamplerKind.EXTERNAL)


def identify_sampler(sampler: Any) -> SamplerInfo:
    """Return the classification of the SAMPLER object `sampler`, with its own options."""
    function = getattr(sampler, "sampler_function", sampler)
    name = getattr(function, "__name__", type(function).__name__).removeprefix("sample_").removesuffix("_function")
    if not (getattr(function, "__module__", None) or "").startswith("comfy."):
        return SamplerInfo(name, SamplerKind.EXTERNAL)
    info, options = get_sampler_info(name), getattr(sampler, "extra_options", {})
    is_noiseless = info.kind is SamplerKind.STOCHASTIC and 0 in (options.get("eta"), options.get("s_noise"))
    if type(sampler) is not comfy.samplers.KSAMPLER or options.get("s_churn") or is_noiseless:
        return SamplerInfo(name, SamplerKind.EXTERNAL, constraint=info.constraint)
    return info
