"""ComfyUI's own step caches: EasyCache, LazyCache and ForecastCache."""

from collections.abc import Mapping
from typing import Any

from comfy.patcher_extension import WrapperExecutor
from torch import Tensor


class StepCaches:
    """The per-run state of the step caches in `model_options`. `easy` is EasyCache's or LazyCache's."""

    def __init__(self, model_options: Mapping[str, Any]) -> None:
        options = model_options["transformer_options"]
        self.easy, self.forecast = options.get("easycache"), options.get("forecast_cache")

    def get_names(self) -> list[str]:
        return ([self.easy.name] if self.easy else []) + (["ForecastCache"] if self.forecast else [])

    def count_skipped_calls(self) -> int:
        easy_count = self.easy.total_steps_skipped if self.easy else 0
        return easy_count + (self.forecast.forecast_calls if self.forecast else 0)

    def clear_history(self) -> None:
        """Discard the cached model outputs. The caches cannot see a change of resolution inside APPLY_MODEL."""
        if self.easy:
            skip_count = self.easy.total_steps_skipped
            self.easy.reset()
            # reset() sets the rate to 0, with which the cache would skip every later step.
            self.easy.relative_transformation_rate, self.easy.total_steps_skipped = None, skip_count
        if self.forecast:
            self.forecast.history.clear()
            self.forecast.fit.clear()
            self.forecast.rate = None  # the next two steps are evaluated


def clone_input(executor: WrapperExecutor, x: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """A DIFFUSION_MODEL wrapper that passes on a copy of `x`, which is a list for models with audio.

    EasyCache adds to its input in place. With a float32 model, that input is the sampler's own latent.
    """
    return executor([stream.clone() for stream in x] if isinstance(x, list) else x.clone(), *args, **kwargs)
