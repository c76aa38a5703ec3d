"""The loader, and the schedule that can replace its preset."""

import logging
from functools import partial
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..ddit_core.adapter.directory import BUILT_IN, get_adapter_path, list_adapter_names, load_adapter_for_model
from ..ddit_core.ops.shapes import PATCH_SCALE_NAMES
from ..ddit_core.planning.config import (
    FRONT_LOAD_RANGE,
    LAST_GAP_RANGE,
    MAX_BUDGET,
    MODES,
    PAPER_THRESHOLD,
    PRESETS,
    ScheduleConfig,
)
from ..ddit_core.sampling.vae import validate_vae
from ..ddit_core.sampling.wrapper import apply_ddit
from ..ddit_core.ui.node_status import report_run
from ..ddit_core.utils.files import get_file_fingerprint
from .common import CATEGORY, ScheduleType, get_node_id

DEFAULT_MANUAL = "16x4p, 16x2p, 18xp"


class DDiTLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DDiTLoader",
            display_name="DDiT Loader",
            category=CATEGORY,
            description="Makes the model sample faster with any sampler. Large patches can change the composition, "
            "as another seed would; the faithful preset keeps it.",
            inputs=[
                io.Model.Input(
                    "model", tooltip="Any flow model, such as FLUX, Wan, Qwen-Image or MiniMax H3. Others run as stock."
                ),
                io.Combo.Input(
                    "adapter",
                    list_adapter_names(),
                    tooltip="built-in needs no file. An adapter trained for this model, from the ddit model folder, "
                    "makes large-patch steps more exact at nearly the same speed.",
                ),
                io.Combo.Input(
                    "preset",
                    list(PRESETS),
                    tooltip="The most work to spend, in full-detail steps, with the VAE connected: draft 4, fast 5.5, "
                    "balanced 9, faithful 14, quality 18. fast and draft draw most of the image at half size: they "
                    "risk small lettering, distant faces and fine texture, and under 1024 px or 720p the scene "
                    "itself. faithful keeps the composition, and quality is closest to stock. off is stock.",
                ),
                ScheduleType.Input("schedule", optional=True, tooltip="From DDiT Schedule. It overrides the preset."),
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="The model's VAE, or a tiny one such as taef1. With it, large patches can run for most of "
                    "the way, which makes balanced, fast and draft faster.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="For any sampler.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, adapter: str = BUILT_IN, **_: object) -> str:
        """Return a text that changes with the file `adapter`, so that a retrained one is loaded again."""
        path = get_adapter_path(adapter or BUILT_IN)
        return get_file_fingerprint(path) if path else ""

    @classmethod
    def execute(
        cls, model: ModelPatcher, adapter: str, preset: str, schedule: ScheduleConfig | None = None, vae: Any = None
    ) -> io.NodeOutput:
        note = ""
        if preset == "off":
            override_note = "The connected schedule replaces the preset. For stock, bypass DDiT Loader."
            note = override_note if schedule else "The preset is off."
        config, path = schedule or PRESETS[preset], get_adapter_path(adapter)
        trained_adapter = load_adapter_for_model(model, path) if config and path else None
        vae = validate_vae(model, vae) if config and vae else None
        reporter = partial(report_run, loader_id=get_node_id(cls))
        return io.NodeOutput(apply_ddit(model, config, trained_adapter, vae, reporter, note))


class DDiTSchedule(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def create_floor_input(size: str) -> io.Float.Input:
            tooltip = f"Leave {PATCH_SCALE_NAMES[size]} at this noise level. 0 is automatic, and 1 never uses them. "
            return io.Float.Input(
                f"floor_{size}", default=0.0, min=0, max=1, step=0.005, round=0.001,
                tooltip=tooltip + "Lower is faster, and loses fine detail first.",
            )  # fmt: skip

        return io.Schema(
            node_id="DDiTSchedule",
            display_name="DDiT Schedule",
            category=CATEGORY,
            description="Your own settings for DDiT Loader, in place of a preset.",
            inputs=[
                io.Combo.Input(
                    "mode",
                    list(MODES),
                    tooltip="guarded is what the presets use. paper is the published rule, which skips no "
                    "steps; it needs the VAE or a trained adapter. manual takes sizes from the text.",
                ),
                io.Float.Input(
                    "budget", default=11.0, min=0, max=MAX_BUDGET, step=0.5,
                    tooltip="The most work to spend from noise to image, in full-detail steps. The other steps are "
                    "skipped. Lower is faster. 0 skips none.",
                ),
                io.Float.Input(
                    "threshold", default=0.0, min=0, max=1000, step=0.00001, round=False,
                    tooltip="In paper mode, a patch size is used while its signal is under this. Higher keeps large "
                    f"patches longer, which is faster. 0 is {PAPER_THRESHOLD:g}. The other modes ignore it.",
                ),
                io.Float.Input(
                    "quantile", default=0.4, min=-1, max=1, step=0.05,
                    tooltip="Which patch speaks for the image: 0 the calmest, 1 the busiest. Lower is faster. "
                    "Below 0 takes the mean.",
                ),
                io.Int.Input(
                    "order", default=3, min=1, max=3,
                    tooltip="Which difference of the latent is the signal. Higher gives a smaller signal, "
                    "which is faster.",
                ),
                create_floor_input("2p"),
                create_floor_input("4p"),
                io.String.Input(
                    "manual", default=DEFAULT_MANUAL,
                    tooltip="Steps x size, from noise to image: 4p is extra-large patches, 2p large ones and p full "
                    "detail. Other step counts keep the proportions. More 4p and 2p is faster.",
                ),
                io.Float.Input(
                    "front_load", default=ScheduleConfig.front_load, min=FRONT_LOAD_RANGE[0], max=FRONT_LOAD_RANGE[1],
                    step=0.05, optional=True, tooltip="1 spaces the steps that run evenly. Higher moves them early, "
                    "which keeps the composition and costs detail. The speed stays the same.",
                ),
                io.Float.Input(
                    "last_gap", default=ScheduleConfig.last_gap, min=LAST_GAP_RANGE[0], max=LAST_GAP_RANGE[1],
                    step=0.05, optional=True, tooltip="How far from the end the last step that runs lies, in gaps. "
                    "Lower leaves less grain. The speed stays the same.",
                ),
                io.Boolean.Input(
                    "safe_floors", default=False, optional=True,
                    tooltip="Go below the model's own floors only in runs that the VAE or an adapter can upscale, "
                    "where that does no harm. The speed stays the same.",
                ),
            ],
            outputs=[ScheduleType.Output(display_name="schedule", tooltip="For DDiT Loader.")],
        )  # fmt: skip

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        if inputs["mode"] != "manual" and inputs.get("manual", "").strip() not in ("", DEFAULT_MANUAL):
            logging.warning("DDiT Schedule ignores its manual text, since its mode is %s.", inputs["mode"])
        return io.NodeOutput(ScheduleConfig(inputs["mode"]).with_inputs(**inputs))
