"""Adds DDiT to a clone of a model, as one stateless SAMPLER_SAMPLE wrapper."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ..adapter.layers import Adapter
from ..planning.config import ScheduleConfig
from .denoiser import WRAPPER_KEY
from .run import SamplingRun
from .trace import Trace

# Takes a run's trace and step count. Its context spans the run, and gives the function to call after each step.
type Reporter = Callable[[Trace, int], AbstractContextManager[Callable[[], None]]]

_collected_traces: ContextVar[list[Trace] | None] = ContextVar("ddit_traces", default=None)


@contextmanager
def collect_traces() -> Iterator[list[Trace]]:
    """Yield a list that receives the trace of each run that finishes inside the block."""
    traces: list[Trace] = []
    token = _collected_traces.set(traces)
    try:
        yield traces
    finally:
        _collected_traces.reset(token)


def has_ddit(model: ModelPatcher) -> bool:
    return bool(model.get_wrappers(WrappersMP.SAMPLER_SAMPLE, WRAPPER_KEY))


def remove_ddit(model: ModelPatcher) -> ModelPatcher:
    """Return a clone of `model` without DDiT's wrapper and adapter."""
    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, WRAPPER_KEY)
    model.remove_additional_models(WRAPPER_KEY)
    return model


def apply_ddit(
    model: ModelPatcher, config: ScheduleConfig | None, adapter: Adapter | None = None, vae: Any = None,
    reporter: Reporter | None = None, config_note: str = "",
) -> ModelPatcher:  # fmt: skip
    """Return a clone of `model` whose DDiT settings are these. A `config` of None is the preset `off`.

    `vae` must have passed validate_vae. `config_note` tells the user why these settings were chosen.
    """
    model = remove_ddit(model)
    if config and adapter:  # as an additional model, so that ComfyUI loads, counts and unloads it
        model.set_additional_models(WRAPPER_KEY, [_create_patcher(adapter, model.load_device, model.offload_device)])
    wrapper = SamplerWrapper(config, vae, reporter or (lambda *_: nullcontext(lambda: None)), config_note)
    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, WRAPPER_KEY, wrapper)
    return model


def _create_patcher(adapter: Adapter, *devices: Any) -> ModelPatcher:
    patcher = ModelPatcher(adapter, *devices)
    # The multi-GPU nodes create their copy of each additional model through this.
    patcher.cached_patcher_init = lambda **_: _create_patcher(copy.deepcopy(adapter), *devices), ()
    return patcher


@dataclass(frozen=True)
class SamplerWrapper:
    config: ScheduleConfig | None
    vae: Any
    reporter: Reporter
    config_note: str

    def __call__(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        """Run as the innermost SAMPLER_SAMPLE wrapper, whatever the order of the nodes.

        Another wrapper may call the sampler several times, each with its own latent and sigmas, as Context Windows
        does. Each of those calls needs its own plan.
        """
        wrappers = [*executor.wrappers[executor.idx + 1 :], self._sample_and_report]
        executor = WrapperExecutor.new_class_executor(executor.original, executor.class_obj, wrappers)
        return executor.execute(*args, **kwargs)

    def _sample_and_report(
        self, executor: WrapperExecutor, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        trace = Trace(self.config.name if self.config else "off", self.config_note)
        with self.reporter(trace, len(sigmas) - 1) as on_step:
            sample = SamplingRun(self.config, self.vae, trace, on_step, executor) if self.config else executor
            latent = sample(guider, sigmas, *args, **kwargs)
        logging.info(trace.summary)
        if (traces := _collected_traces.get()) is not None:
            traces.append(trace)
        return latent
