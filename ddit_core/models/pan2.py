"""PAN2."""

from .base import ModelFamily


class PAN2Family(ModelFamily):
    model_classes = ("PAN2",)

    @property
    def predicts_whole_steps(self) -> bool:
        return getattr(self.diffusion_model, "pdd_sigmas", None) is not None
