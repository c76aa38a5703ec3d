"""The node that trains an adapter."""

import logging
from dataclasses import fields
from typing import Any

from comfy_api.latest import io, ui

from ..ddit_core.adapter.directory import get_adapter_directories, load_adapter_for_model
from ..ddit_core.demo.dataset import get_dataset
from ..ddit_core.planning.config import PRESETS
from ..ddit_core.sampling.wrapper import apply_ddit
from ..ddit_core.training.jobs import train_adapter
from ..ddit_core.training.settings import TrainingSettings
from ..ddit_core.training.teacher import Teacher
from ..ddit_core.ui.charts import draw_loss
from ..ddit_core.ui.node_status import report_run
from ..ddit_core.utils.prompts import is_blank, load_prompt_text
from .common import (
    CATEGORY,
    create_prompts_input,
    create_setting_input,
    get_input_directory,
    get_prompts_fingerprint,
    to_image_tensor,
    track_job,
)

REQUIRED_INPUTS = ("width", "height", "steps", "name")
SETTINGS_BEFORE_VAE = 22  # saved workflows depend on the order, so newer settings follow the vae input


class DDiTTrainer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        settings = [
            create_setting_input(field, optional=field.name not in REQUIRED_INPUTS)
            for field in fields(TrainingSettings)
        ]
        return io.Schema(
            node_id="DDiTTrainer",
            display_name="DDiT Trainer",
            category=CATEGORY,
            description="Trains an adapter for a FLUX or Wan model from prompts alone, and saves it in the ddit model "
            "folder. After a cancel, queue it again to resume. Once it has finished, it returns that adapter.",
            inputs=[
                io.Model.Input("model", tooltip="The FLUX or Wan model to train for. It is not changed."),
                io.Clip.Input("clip", tooltip="Its text encoder."),
                create_prompts_input(),
                *settings[:SETTINGS_BEFORE_VAE],
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="Connect the model's VAE to also train a small latent upscaler, which replaces the "
                    "VAE during sampling and is much faster.",
                ),
                *settings[SETTINGS_BEFORE_VAE:],
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the new adapter and the balanced preset."),
                io.Image.Output(display_name="loss", tooltip="The loss, and the held-out error beside built-in's."),
            ],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, prompts: str = "", **_: object) -> str:
        return repr(get_prompts_fingerprint(prompts))

    @classmethod
    def execute(cls, model: Any, clip: Any, prompts: str, vae: Any = None, **inputs: Any) -> io.NodeOutput:
        with track_job() as (status, on_progress):
            prompts = load_prompt_text(prompts, get_input_directory())
            prompts = get_dataset(clip).get_training_prompts() if is_blank(prompts) else prompts
            teacher = Teacher(model, clip, TrainingSettings(**inputs), vae)
            result = train_adapter(teacher, prompts, get_adapter_directories()[0], on_progress)
            status.update_fields(headline=result.lines[0], lines=result.lines[1:])
        logging.log(logging.WARNING if result.has_warning else logging.INFO, "DDiT: %s", result.summary)
        chart, adapter = to_image_tensor(draw_loss(result)), load_adapter_for_model(model, result.path)
        model = apply_ddit(model, PRESETS["balanced"], adapter, reporter=report_run)
        return io.NodeOutput(model, chart, ui=ui.PreviewImage(chart))
