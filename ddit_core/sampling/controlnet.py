"""Runs ControlNets on the low-resolution latent, so that their residuals match its tokens and cost less."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import comfy.controlnet
import numpy as np
from comfy.k_diffusion.utils import append_dims
from torch import Tensor

from ..ops.resampler import DCTResampler
from ..ops.shapes import Shape


def iter_controlnets(control: Any) -> Iterator[Any]:
    while control is not None:
        yield control
        control = control.previous_controlnet


def can_downscale_controlnet(control: Any) -> bool:
    """Return whether the chain `control` holds only ComfyUI's classes. Other packs' may keep state per shape."""
    return all(
        isinstance(link, comfy.controlnet.ControlNet) and type(link).__module__ == comfy.controlnet.__name__
        for link in iter_controlnets(control)
    )


def is_controlnet_active(control: Any, sigma: float) -> bool:
    return is_in_sigma_range(sigma, *getattr(control, "timestep_range", None) or (1.0, 0.0))


def is_in_sigma_range(sigma: float, start: float, end: float) -> bool:
    """Return whether `sigma` lies from `start` down to `end`, compared in float32 as ComfyUI does."""
    return bool(np.float32(end) <= np.float32(sigma) <= np.float32(start))


class LowResolutionControlNet:
    """Replaces the chain `control` on low-resolution steps, without modifying it."""

    def __init__(self, control: Any, create_resampler: Callable[[Tensor], DCTResampler | None]) -> None:
        self.control, self.create_resampler = control, create_resampler
        self.copies: dict[tuple[int, Shape], Any] = {}  # by id and shape, so that each hint is encoded once per shape

    def get_control(self, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (resampler := self.create_resampler(x)) is None:
            return self.control.get_control(x, sigma, *args, **kwargs)
        head, sigma_value = None, float(sigma[0])
        for link in reversed(list(iter_controlnets(self.control))):
            if is_controlnet_active(link, sigma_value):  # its range refers to the unshifted sigma
                shallow_copy = self._get_copy(link, resampler.low_resolution_shape)
                shallow_copy.previous_controlnet, head = head, shallow_copy
        if head is None:
            return None
        model_input = resampler.downscale_input(x, append_dims(sigma, x.ndim))
        return head.get_control(model_input, resampler.shift_sigma(sigma), *args, **kwargs)

    def _get_copy(self, link: Any, shape: Shape) -> Any:
        if (key := (id(link), shape)) not in self.copies:
            shallow_copy = self.copies[key] = copy.copy(link)
            shallow_copy.cond_hint = shallow_copy.timestep_range = None
            shallow_copy.upscale_algorithm = "area"  # the default, nearest neighbor, would drop thin lines
        return self.copies[key]
