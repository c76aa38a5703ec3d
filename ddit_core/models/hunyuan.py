"""HunyuanImage 2.1 and HunyuanVideo, which share a network."""

from ..planning.profile import ModelProfile
from .base import CONSERVATIVE_SPECTRUM, VIDEO_COSTS, ModelFamily


class HunyuanImageFamily(ModelFamily):
    model_classes = ("HunyuanImage21",)

    @property
    def predicts_whole_steps(self) -> bool:
        """True for MeanFlow models. The refiner has their layers, and passes `disable_time_r`."""
        is_refiner = type(self.model.model).__name__ == "HunyuanImage21Refiner"
        return getattr(self.diffusion_model, "time_r_in", None) is not None and not is_refiner


class HunyuanVideoFamily(HunyuanImageFamily):
    model_classes = ("HunyuanVideo",)
    profile = ModelProfile(CONSERVATIVE_SPECTRUM, VIDEO_COSTS)
