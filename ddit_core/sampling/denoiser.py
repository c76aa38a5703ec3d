"""Makes one model call at a patch scale, through wrappers in one run's copy of the model options."""

import logging
import re
import traceback
from collections.abc import Callable, Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import comfy.model_patcher
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..adapter.adapted_model import AdaptedModel
from ..adapter.layers import Adapter
from ..models.base import ModelFamily
from ..ops.resampler import DCTResampler
from ..ops.resize import get_spatial_shape
from ..ops.shapes import BASE_PATCH_SCALE
from ..planning.types import Constraint, Feature, SamplingContext, UnsupportedStepError
from .cleanup import release_cuda_graphs
from .conditioning import DownscaledConditioning
from .controlnet import LowResolutionControlNet
from .loop import ModelCall
from .recorder import Evaluation
from .step_caches import StepCaches, clone_input

WRAPPER_KEY = "ddit"
# What code for full-resolution tokens raises at low resolution. An interrupt is none of these.
SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|allocate memory|not enough memory|allocation on device", re.I)
PACKAGE_DIRECTORY, LIBRARY_NAMES = Path(__file__).parents[1], ("torch", "einops", "numpy")


def get_adapter(model: ModelPatcher) -> Adapter | None:
    return next((patcher.model for patcher in model.get_additional_models_with_key(WRAPPER_KEY)), None)


def get_named_conds(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return by name the `args` and `kwargs` that an APPLY_MODEL wrapper receives after x and sigma."""
    return dict(zip(("c_concat", "c_crossattn", "control", "transformer_options"), args, strict=False)) | kwargs


class MultiScaleDenoiser:
    """x keeps its full size down to APPLY_MODEL, so samplers, masks, areas and previews need no change.

    That wrapper also lies outside the code that TorchCompileModel traces, and receives x in float32.
    `get_adapter_scales` returns the patch scales at which this run uses an adapter's layers.
    """

    def __init__(
        self, context: SamplingContext, family: ModelFamily, model_options: dict[str, Any],
        conditioning: DownscaledConditioning | None, get_adapter_scales: Callable[[Adapter], Collection[int]],
    ) -> None:  # fmt: skip
        self.context, self.family, self.caches = context, family, StepCaches(model_options)
        self.conditioning, self.get_adapter_scales = conditioning, get_adapter_scales
        self.adapted_models: dict[tuple[int, int], AdaptedModel] = {}  # by model id and scale: a guider may have two
        self.controlnets: dict[int, LowResolutionControlNet] = {}
        self.patch_scale = self.last_patch_scale = BASE_PATCH_SCALE  # of the current call, and of the last
        self.applied_scales: list[int] = []  # of each APPLY_MODEL call within the current call

    def add_wrappers(
        self, model_options: dict[str, Any], predict_noise: Callable[..., Tensor] | None
    ) -> dict[str, Any]:
        """Return a copy of `model_options` with `predict_noise` outermost, and this object's wrappers innermost."""
        model_options = comfy.model_patcher.create_model_options_clone(model_options)
        wrappers = model_options["transformer_options"].setdefault("wrappers", {})
        for wrapper_type, wrapper in {
            WrappersMP.PREDICT_NOISE: predict_noise,
            WrappersMP.APPLY_MODEL: self._record_input if wrappers.get(WrappersMP.APPLY_MODEL) else None,
            WrappersMP.DIFFUSION_MODEL: clone_input if self.caches.easy else None,
        }.items():
            if wrapper:
                wrappers[wrapper_type] = {f"{WRAPPER_KEY}.outer": [wrapper], **wrappers.get(wrapper_type, {})}
        wrappers.setdefault(WrappersMP.CALC_COND_BATCH, {})[WRAPPER_KEY] = [self._calc_cond_batch]
        wrappers.setdefault(WrappersMP.APPLY_MODEL, {})[WRAPPER_KEY] = [self._apply_model]
        return model_options

    def close(self) -> None:
        """Break the ControlNets' reference cycle, and leave ComfyUI ready for a full-resolution run."""
        self.controlnets.clear()
        self._switch_patch_scale(BASE_PATCH_SCALE)

    def __call__(self, call_model: ModelCall, patch_scale: int) -> Evaluation:
        """Return the result of `call_model` at `patch_scale`, or at full resolution if that call fails."""
        try:
            return self._evaluate_at_scale(call_model, patch_scale)
        except UnsupportedStepError as error:
            reason = str(error)
        except SHAPE_ERRORS as error:
            if patch_scale == BASE_PATCH_SCALE or _is_internal_error(error) or OUT_OF_MEMORY_PATTERN.search(str(error)):
                raise
            logging.info("DDiT: a low-resolution model call failed, and is repeated at full resolution: %s", error)
            reason = "the model, or a patch on it, does not fit them"
        # The retry follows the handlers, whose traceback holds the failed call's tensors.
        predictions = self._evaluate_at_scale(call_model, BASE_PATCH_SCALE).predictions
        return Evaluation(predictions, BASE_PATCH_SCALE, Constraint(Feature.LOW_RESOLUTION, reason))

    def _switch_patch_scale(self, patch_scale: int) -> None:
        """Discard the state that ComfyUI holds for the previous patch scale. A retry is such a switch too."""
        if patch_scale != self.last_patch_scale:
            release_cuda_graphs()
            self.caches.clear_history()
        self.last_patch_scale = patch_scale

    def _evaluate_at_scale(self, call_model: ModelCall, patch_scale: int) -> Evaluation:
        self._switch_patch_scale(patch_scale)
        skip_count = self.caches.count_skipped_calls()
        self.patch_scale, self.applied_scales = patch_scale, []
        # A second shape would make torch recompile the full-resolution graph with dynamic shapes.
        is_eager = patch_scale != BASE_PATCH_SCALE and hasattr(torch.compiler, "set_stance")
        try:
            with torch.compiler.set_stance("force_eager") if is_eager else nullcontext():
                predictions = call_model()
        finally:
            self.patch_scale = BASE_PATCH_SCALE
        is_cached = self.caches.count_skipped_calls() > skip_count
        if is_cached or (applied_scale := max(self.applied_scales, default=BASE_PATCH_SCALE)) == patch_scale:
            return Evaluation(predictions, patch_scale, is_cached=is_cached)
        reason = "the areas or tiles are too small" if self.applied_scales else "another node calls the model itself"
        feature = Feature.LOW_RESOLUTION if applied_scale == BASE_PATCH_SCALE else Feature.MAX_PATCH_SCALE
        return Evaluation(predictions, applied_scale, Constraint(feature, reason))

    def _create_resampler(self, x: Tensor, adapter: Adapter | None) -> DCTResampler | None:
        """Return the resampler for `x`, or None if `x` is an area or a tile that is too small to downscale."""
        profile, layout = self.context.profile, self.context.layout
        shape = layout.shape if layout.video_shape else get_spatial_shape(x)
        scales = [scale for scale in self.context.min_sigmas if scale <= self.patch_scale]
        scale = max(
            (scale for scale in scales if shape == layout.shape or profile.is_large_enough(shape, scale)), default=0
        )
        if adapter and scale in self.get_adapter_scales(adapter):
            return adapter.create_resampler(shape, scale)
        return DCTResampler(shape, scale, profile.patch_size, profile.pack_size) if scale else None

    def _calc_cond_batch(
        self,
        executor: WrapperExecutor,
        model: Any,
        conds: list[Any],
        x: Tensor,
        sigma: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.patch_scale != BASE_PATCH_SCALE:
            conds = [group and [self._replace_cond(cond, model) for cond in group] for group in conds]
            x = self.conditioning.replace_masked_region(model, x, sigma) if self.conditioning else x
        return executor(model, conds, x, sigma, *args, **kwargs)

    def _replace_cond(self, cond: dict[str, Any], model: Any) -> dict[str, Any]:
        """Return `cond` with the ControlNet and the image conditions for low resolution."""
        if (control := cond.get("control")) is not None:
            adapter = get_adapter(model.current_patcher)
            replacement = LowResolutionControlNet(control, lambda x: self._create_resampler(x, adapter))
            cond = {**cond, "control": self.controlnets.setdefault(id(control), replacement)}
        return self.conditioning.replace_conditions(cond) if self.conditioning else cond

    def _record_input(self, executor: WrapperExecutor, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Keep a copy of `x`, so that `_apply_model` can tell whether another wrapper has written into it."""
        if self.patch_scale != BASE_PATCH_SCALE:
            get_named_conds(args, kwargs)["transformer_options"][WRAPPER_KEY] = x.clone()
        return executor(x, sigma, *args, **kwargs)

    def _apply_model(self, executor: WrapperExecutor, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.patch_scale == BASE_PATCH_SCALE:
            return executor(x, sigma, *args, **kwargs)
        model, conds = executor.class_obj, get_named_conds(args, kwargs)
        outer_x = conds["transformer_options"].pop(WRAPPER_KEY, None)
        if outer_x is not None and outer_x.shape == x.shape and not torch.equal(outer_x, x):
            raise UnsupportedStepError("another node writes input frames or other values into the latent")
        adapter = get_adapter(model.current_patcher)
        resampler = self._create_resampler(x, adapter)
        self.applied_scales.append(scale := resampler.patch_scale if resampler else BASE_PATCH_SCALE)
        if resampler is None:
            return executor(x, sigma, *args, **kwargs)
        if not adapter or scale not in self.get_adapter_scales(adapter):
            return self.family.apply_low_resolution(executor, resampler, x, sigma, conds)
        if (key := (id(model), scale)) not in self.adapted_models:
            self.adapted_models[key] = AdaptedModel(model, self.family, adapter.scale_layers[scale])
        return self.adapted_models[key](resampler, x, sigma, conds)


def _is_internal_error(error: Exception) -> bool:
    """Return whether `error` arose in this package, ignoring the frames of LIBRARY_NAMES."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame in frames if frame.f_globals.get("__name__", "").split(".")[0] not in LIBRARY_NAMES]
    return Path(frames[-1].f_code.co_filename).is_relative_to(PACKAGE_DIRECTORY)
