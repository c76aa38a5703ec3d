"""Measures a sampling run from outside the model, so that every accelerator is measured the same way."""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
import psutil
import torch
from comfy.model_patcher import ModelPatcher

from ..models.base import get_diffusion_model
from ..ops.shapes import PATCH_SCALES

# Layers that receive only image tokens. The last match is deep enough for any cache to skip it.
PROBE_PATTERN = re.compile(r".*\.(img_mlp|ffn|feed_forward|x_block\.mlp)\.")


@dataclass
class Measurement:
    seconds: float = 0.0
    peak_bytes: int = 0
    passes: list[tuple[int, int]] = field(default_factory=list)  # the batch size and token count of each forward pass

    def compute_cost(self, costs: Mapping[int, float], full_token_count: int) -> float:
        """Return the cost of `passes` in evaluations of one batch item, interpolating `costs` by token count."""
        fractions, values = [scale**-2 for scale in PATCH_SCALES], [costs[scale] for scale in PATCH_SCALES]
        return sum(size * float(np.interp(count / full_token_count, fractions, values)) for size, count in self.passes)


@contextmanager
def _track_peak_memory(device: torch.device, measurement: Measurement) -> Iterator[None]:
    """Set `measurement.peak_bytes` to torch's allocations on a CUDA `device`, or else to the process's RSS."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield
        measurement.peak_bytes = torch.cuda.max_memory_allocated(device)
        return
    process, stop_event = psutil.Process(), threading.Event()

    def poll_memory() -> None:
        while not measurement.peak_bytes or not stop_event.wait(0.02):
            measurement.peak_bytes = max(measurement.peak_bytes, process.memory_info().rss)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@contextmanager
def measure_run(model: ModelPatcher) -> Iterator[Measurement]:
    """Yield the measurement of the block. The block must copy its result to the CPU, which synchronizes the device."""
    measurement, modules = Measurement(), get_diffusion_model(model.model).named_modules()
    probes = [module for name, module in modules if PROBE_PATTERN.match(name) and hasattr(module, "in_features")]
    with ExitStack() as stack:
        if probes and "torch_compile_kwargs" not in model.model_options:  # a traced hook would change the timing
            hook = probes[-1].register_forward_pre_hook(lambda _, args: measurement.passes.append(args[0].shape[:2]))
            stack.enter_context(hook)
        stack.enter_context(_track_peak_memory(model.load_device, measurement))
        start_time = time.perf_counter()
        yield measurement
        measurement.seconds = time.perf_counter() - start_time
