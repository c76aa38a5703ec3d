"""Flux3."""

from .base import ModelFamily


class Flux3Family(ModelFamily):
    model_classes = ("Flux3",)

    @property
    def predicts_whole_steps(self) -> bool:
        return getattr(self.diffusion_model, "flow_map", False)
