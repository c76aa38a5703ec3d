"""The default prompts for a model, and the ground truth that is known for a prompt."""

from collections.abc import Callable

from torch import Tensor

from ..utils.prompts import read_prompts

type FeatureExtractor = Callable[[Tensor], Tensor]  # from frames to [patches, features]
type FrameScorer = Callable[[Tensor, Tensor], dict[str, float]]  # from a contender's frames and the baseline's


class Dataset:
    """The defaults, which have no ground truth. All frames are uint8 [frames, height, width, 3]."""

    def get_training_prompts(self) -> str:
        return read_prompts()

    def get_evaluation_prompts(self) -> str:
        return read_prompts()

    def get_model_prompt(self, prompt: str) -> str:
        """Return the text to encode for `prompt`. An editing dataset returns an instruction."""
        return prompt

    def get_source_image(self, prompt: str, height: int, width: int) -> Tensor | None:
        """Return the image that the model edits for `prompt`, or None if it generates from text alone."""
        return None

    def get_references(self, prompt: str, height: int, width: int, frame_count: int, seed: int) -> Tensor | None:
        """Return frames that a good result for `prompt` resembles, or None if there is no ground truth."""
        return None

    def create_edit_scorer(
        self, prompt: str, height: int, width: int, extract_features: FeatureExtractor
    ) -> FrameScorer | None:
        """Return the function that scores an edit of the source image for `prompt`, if there is one."""
        return None
