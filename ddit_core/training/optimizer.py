"""Creates the optimizer and the learning-rate scheduler."""

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..utils.errors import import_optional

OPTIMIZER_STATE_COPIES = {"adamw": 2, "prodigy": 4}  # tensors of each parameter's size
BETAS, WARMUP_FRACTION = (0.9, 0.99), 0.03


def create_optimizer(name: str, parameters: list[nn.Parameter], learning_rate: float) -> Optimizer:
    """Return the optimizer `name`. A `learning_rate` of 0 selects its default."""
    if name == "adamw":
        return AdamW(parameters, learning_rate or 1e-4, BETAS, weight_decay=0, foreach=True)
    prodigy = import_optional("prodigyopt").Prodigy
    return prodigy(parameters, learning_rate or 1.0, BETAS, use_bias_correction=True, safeguard_warmup=True)


def create_scheduler(optimizer: Optimizer, first_step: int, step_count: int, decay_fraction: float) -> LambdaLR:
    """Return a linear warmup, and a linear decay to 0 over the last `decay_fraction` of `step_count` steps."""

    def compute_factor(step: int) -> float:
        progress = (step + 0.5) / step_count
        return min(1, progress / WARMUP_FRACTION, (1 - progress) / decay_fraction)

    (group,) = optimizer.param_groups
    group["initial_lr"] = optimizer.defaults["lr"]
    scheduler = LambdaLR(optimizer, compute_factor, last_epoch=first_step - 1)
    del group["initial_lr"]  # the scheduler has copied it, and checkpoints have no such key
    return scheduler
