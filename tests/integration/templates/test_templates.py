"""Executes ComfyUI's most used official templates with DDiT Loader, and compares each with its baseline without it.

These tests use the pack through its node id and its log message only. They import nothing from `ddit_core`.
"""

from functools import lru_cache
from itertools import groupby

import comfyui_version
import nodes
import pytest
import torch

from .conversion import convert_workflow, get_node_types, load_workflow
from .expectations import EXPECTED_RUNS, Unaccelerated
from .runner import execute_prompt, find_sampling_nodes, register_nodes

COMFYUI_VERSION = tuple(map(int, comfyui_version.__version__.split(".")[:2]))
ALL_TEMPLATES_VERSION = (0, 50)  # from this version on, a missing node is a failure
UNACCELERATED_MESSAGE = "Ran as stock"
# To save time, videos are shortened. Only MiniMax H3 Image, which runs as stock at any size, loses resolution.
FRAME_COUNT_INPUTS = {
    "WanImageToVideo": {"length": 5},
    "Wan22ImageToVideoLatent": {"length": 5},
    "MiniMaxH3ImageToVideo": {"length": 22},
    "MiniMaxH3ReferenceToVideo": {"length": 22},
    "EmptyLTXVLatentVideo": {"length": 9},
    "LTXVEmptyLatentAudio": {"frames_number": 9},
}
MAX_MEGAPIXELS = 1.0


@pytest.fixture(scope="module", autouse=True)
def node_registry():
    with register_nodes():
        yield


def build_prompt(template_name):
    workflow = load_workflow(template_name)
    missing_types = sorted(get_node_types(workflow) - nodes.NODE_CLASS_MAPPINGS.keys())
    if missing_types and COMFYUI_VERSION < ALL_TEMPLATES_VERSION:
        pytest.skip(f"ComfyUI {comfyui_version.__version__} lacks {', '.join(missing_types)}")
    assert not missing_types
    prompt = convert_workflow(workflow)
    for node in prompt.values():
        inputs = node["inputs"]
        inputs |= FRAME_COUNT_INPUTS.get(node["class_type"], {})
        inputs |= {name: min(value, MAX_MEGAPIXELS) for name, value in inputs.items() if name.endswith("megapixels")}
    return prompt


@lru_cache(maxsize=1)
def execute_baseline(template_name):
    return execute_prompt(build_prompt(template_name), presets={})


def list_evaluations(run):
    """Return (latent width, batch items) per evaluation. CFG may split one evaluation into several network calls."""
    groups = groupby(run.calls, key=lambda call: (call.sigma, call.latent_width))
    return [(latent_width, sum(call.batch_size for call in calls)) for (_, latent_width), calls in groups]


def get_report(run):
    [report] = [message for message in run.log_messages if message.startswith("DDiT:")]
    return report


def compute_nmse(latent, baseline):
    return float((latent - baseline).square().mean() / baseline.var())


def compute_stream_errors(latent, baseline_run):
    """Return the NMSE of each stream. In a packed latent's total, the video would hide the audio."""
    sizes = [shape.numel() for shape in baseline_run.latent_shapes]
    streams = (tensor.flatten().split(sizes) for tensor in (latent, baseline_run.latent))
    return list(map(compute_nmse, *streams))


def assert_unaccelerated(run, baseline_run, expected):
    report = get_report(run)
    assert UNACCELERATED_MESSAGE in report and expected.reason in report
    assert run.step_count == expected.step_count
    assert run.calls == baseline_run.calls and not run.uses_vae
    assert torch.equal(run.latent, baseline_run.latent)


def assert_accelerated(run, baseline_run, expected):
    report, evaluations = get_report(run), list_evaluations(run)
    assert UNACCELERATED_MESSAGE not in report
    [(full_width, batch_size)] = set(list_evaluations(baseline_run))
    low_count = sum(width < full_width for width, _ in evaluations)
    counts = low_count, len(evaluations) - low_count, run.step_count - len(evaluations)
    assert counts == (expected.low, expected.full, expected.skipped), report
    low_width = -(-full_width // 4) * 2  # half the width, rounded up to whole patches
    assert evaluations == [(low_width, batch_size)] * expected.low + [(full_width, batch_size)] * expected.full
    assert run.uses_vae == expected.uses_vae, report
    if expected.max_nmse is not None:
        assert 0 < max(compute_stream_errors(run.latent, baseline_run)) < expected.max_nmse
        # Negative control: the result of sampling in a single step exceeds the bound in every stream.
        assert min(compute_stream_errors(baseline_run.first_denoised, baseline_run)) > expected.max_nmse


@pytest.mark.parametrize("preset", ["balanced", "fast"])
@pytest.mark.parametrize(
    "template_name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in EXPECTED_RUNS]
)
def test_template_runs_as_expected(template_name, preset):
    prompt, baseline = build_prompt(template_name), execute_baseline(template_name)
    result = execute_prompt(prompt, dict.fromkeys(find_sampling_nodes(prompt), preset))

    assert result.outputs and result.outputs.keys() == baseline.outputs.keys()
    for name, output in result.outputs.items():
        assert output.shape == baseline.outputs[name].shape and output.isfinite().all(), name

    upstream_presets = {}  # of the accelerated runs so far
    for index, (run, expected) in enumerate(zip(result.runs, EXPECTED_RUNS[template_name][preset], strict=True)):
        baseline_run = baseline.runs[index]
        assert all(call.returned for call in run.calls), f"a network call raised: {run.log_messages}"
        assert run.latent.shape == baseline_run.latent.shape and run.latent.isfinite().all()
        if isinstance(expected, Unaccelerated):
            if upstream_presets:  # the baseline of this run must start from the same accelerated latent
                baseline_run = execute_prompt(prompt, upstream_presets).runs[index]
            assert_unaccelerated(run, baseline_run, expected)
        else:
            assert_accelerated(run, baseline_run, expected)
            upstream_presets[run.node_id] = preset
