"""Effects that other nodes limit to a range of steps."""

from functools import cache, partial

import nodes
import pytest

from .graphs import CHANGE_REASON, apply_ddit_loader, build_batched_graph, build_mini_flux_graph, execute_node


@cache
def sample_baseline(steps):
    return build_batched_graph(128, 6, steps=steps, cfg=3).sample_with_ksampler()


def apply_skip_layer_guidance(model, start, end, is_enabled):
    layers = {"double_layers": "1", "single_layers": ""}
    return execute_node(
        "SkipLayerGuidanceDiT", model=model, scale=float(is_enabled), start_percent=start, end_percent=end, **layers
    )[0]


def apply_cfg_override(model, start, end, is_enabled):
    if "CFGOverride" not in nodes.NODE_CLASS_MAPPINGS:
        pytest.skip("this ComfyUI has no CFGOverride")
    return execute_node("CFGOverride", model=model, cfg=6 if is_enabled else 3, start_percent=start, end_percent=end)[0]


@pytest.mark.parametrize("apply_effect", [apply_skip_layer_guidance, apply_cfg_override])
@pytest.mark.parametrize(
    ("start", "end"),
    [
        (0.5, 0.6),
        (0.39, 0.41),
        *(pytest.param(*bounds, marks=pytest.mark.slow) for bounds in [(0.72, 0.85), (0.01, 0.15)]),
    ],
)
def test_effect_keeps_its_strength_on_any_range(apply_effect, start, end):
    graph = build_batched_graph(128, 6, steps=30, cfg=3)

    def measure_effect(preset):
        def sample_with_effect(is_enabled):
            return graph.sample_with_ksampler(
                apply_ddit_loader(apply_effect(graph.model, start, end, is_enabled), preset)
            )

        disabled = sample_baseline(graph.steps) if preset == "off" else sample_with_effect(False)
        return (sample_with_effect(True) - disabled).flatten(1).norm(dim=1)

    assert 0.7 < float((measure_effect("balanced") / measure_effect("off")).median()) < 1.3


def create_empty_closure():
    """Return a closure whose variable is never assigned."""
    if not create_empty_closure:
        unassigned = 1
    return lambda: unassigned


class BlockPatch:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, inputs, extra, **_):
        return extra["original_block"](inputs)


@pytest.mark.parametrize(
    ("patch", "change_indices"),
    [
        (BlockPatch(sigma_start=0.8, sigma_end=0.5), [11, 19]),
        (BlockPatch(start_at=0.3, end_at=0.7).__call__, [8, 17]),
        (partial(BlockPatch(), start_percent=0.3, end_percent=1.0), [8]),
        (BlockPatch(weight=0.5, blend=0.8, sigmas=[0.9, 0.7, 0.5]), []),
        (BlockPatch(hook=create_empty_closure()), []),
    ],
)
def test_range_is_found_in_attributes_methods_and_partials(patch, change_indices):
    graph = build_mini_flux_graph(64)
    model = graph.model.clone()
    model.set_model_patch_replace(patch, "dit", "double_block", 1)
    assert [
        step.index for step in graph.sample_with_trace(model)[1].steps if step.reason == CHANGE_REASON
    ] == change_indices
