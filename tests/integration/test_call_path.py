"""The number of source files that one low-resolution evaluation passes through."""

import sys
from pathlib import Path

import comfy.sample
import pytest
import torch

import ddit_core

from .graphs import apply_ddit_loader, build_mini_flux_graph, generate_noise, import_pack_module, set_cond_values

MAX_FILE_COUNT = 7  # docs/architecture.md
PACKAGE_DIRECTORY = Path(ddit_core.__file__).parent


def profile_steps(graph, model, positive):
    """Return the trace of a run, and per step the code objects of ddit_core that ran since the previous callback."""
    code_by_step, recorder_frame = [set()], None

    def record_event(frame, event, _):
        nonlocal recorder_frame
        if recorder_frame:  # the recorder only observes, so its calls do not count
            recorder_frame = None if event == "return" and frame is recorder_frame else recorder_frame
        elif event == "call" and frame.f_code.co_qualname == "Recorder.record_call":
            recorder_frame = frame
        elif event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE_DIRECTORY)):
            code_by_step[-1].add(frame.f_code)

    latent, previous_profiler = torch.zeros(graph.shape), sys.getprofile()
    with torch.inference_mode(), import_pack_module("sampling.wrapper").collect_traces() as traces:
        sys.setprofile(record_event)
        try:
            comfy.sample.sample(
                model, generate_noise(*graph.shape), graph.steps, graph.cfg, "euler", "simple", positive,
                graph.negative, latent, callback=lambda *_: code_by_step.append(set()), disable_pbar=True, seed=1,
            )  # fmt: skip
        finally:
            sys.setprofile(previous_profiler)
    return traces[0], code_by_step


@pytest.mark.parametrize("has_reference", [False, True])
def test_low_resolution_step_crosses_at_most_seven_files(has_reference):
    graph = build_mini_flux_graph(64)
    references = {"reference_latents": [generate_noise(*graph.shape)]} if has_reference else {}
    model, positive = apply_ddit_loader(graph.model, "fast"), set_cond_values(graph.positive, **references)
    graph.sample_with_ksampler(model, positive=positive)  # fills the caches of the resampling matrices
    trace, code_by_step = profile_steps(graph, model, positive)
    indices = [step.index for step in trace.steps[1:] if step.patch_scale > 1 and not step.skip_kind]
    assert indices
    for index in indices:
        paths = {Path(code.co_filename).relative_to(PACKAGE_DIRECTORY).as_posix() for code in code_by_step[index]}
        assert "sampling/denoiser.py" in paths and len(paths) <= MAX_FILE_COUNT, f"step {index}: {sorted(paths)}"
