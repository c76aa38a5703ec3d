"""A seeded sample of planner inputs, as plain data."""

import random
from typing import NamedTuple

CONFIGS = {  # a preset, or the inputs of DDiT Schedule
    **{name: name for name in ("balanced", "quality", "fast", "draft", "faithful")},
    "budget=9": {"budget": 9},
    "budget=0": {"budget": 0},
    "floor=0.6": {"budget": 6, "floor_2p": 0.6},
    "tuned": {"budget": 7, "floor_2p": 0.7, "floor_4p": 0.95, "safe_floors": True, "front_load": 1.5, "last_gap": 0.6},
    "manual": {"mode": "manual", "budget": 0, "manual": "16x4p, 16x2p, 18xp"},
    "manual,budget=8": {"mode": "manual", "budget": 8, "manual": "3x2p, 2xp"},
    "paper": {"mode": "paper"},
}
MODELS = {  # the spectrum, the costs at 2p and 4p, the time shift, the latent shapes and the frame count
    "flux": ((203.6, 1.92), (0.29, 0.15), 3.16, [(128, 128), (64, 64), (96, 166), (256, 256), (40, 40)], 1),
    "other": ((814.4, 1.92), (0.29, 0.15), 1.15, [(128, 128), (135, 240)], 1),
    "wan": ((219.5, 2.42), (0.15, 0.06), 8.0, [(60, 104), (90, 160), (80, 80)], 21),
}
SAMPLERS = ["euler"] * 3 + ["heun", "res_multistep", "euler_ancestral", "external"]
CONDITIONS = ["none"] * 4 + ["reference", "start_frame", "inpaint"]
SIGMA_RANGES = ["full"] * 7 + ["first_half", "second_half", "img2img"]
UPSCALERS = ["dct", "dct", "vae", "vae", "vae", "slow_vae", "learned", "learned,vae"]
EXTRAS = ["none"] * 10 + ["cache", "no_low_resolution", "changes", "only_2p", "paper_form"]


class PlanCase(NamedTuple):
    config: str
    model: str
    shape: tuple[int, int]
    step_count: int
    sampler: str
    condition: str
    sigma_range: str
    upscaler: str
    extra: str

    def __str__(self):
        return " ".join("x".join(map(str, value)) if isinstance(value, tuple) else str(value) for value in self)

    @property
    def sigmas(self):
        shift = MODELS[self.model][2]
        start, stop = {"full": (1, 0), "first_half": (1, 0.5), "second_half": (0.5, 0), "img2img": (0.8, 0)}[
            self.sigma_range
        ]
        times = [start + (stop - start) * index / self.step_count for index in range(self.step_count)] + [stop]
        return [shift * time / (1 + (shift - 1) * time) for time in times]

    @property
    def vae_cost(self):
        return {"vae": 0.3, "slow_vae": 2.0, "learned,vae": 0.3}.get(self.upscaler)


def sample_plan_cases(count, seed=0):
    """Return `count` cases. The three presets that take large patches come up most often."""
    rng, cases = random.Random(seed), []
    for _ in range(count):
        config, model = rng.choice([*CONFIGS, *["balanced", "fast", "draft"] * 2]), rng.choice(["flux", *MODELS])
        shape, step_count = rng.choice(MODELS[model][3]), rng.choice([1, 3, 4, 6, 8, 10, 12, 16, 20, 25, 28, 40, 50])
        options = map(rng.choice, (SAMPLERS, CONDITIONS, SIGMA_RANGES, UPSCALERS, EXTRAS))
        cases.append(PlanCase(config, model, shape, step_count, *options))
    return cases
