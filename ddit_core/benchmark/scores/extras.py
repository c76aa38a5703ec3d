"""FID, CLIP score and ImageReward, for full-size models. Each downloads a large model."""

from collections.abc import Callable, Iterable

import torch
from PIL import Image
from torch import Tensor

from ...utils.errors import import_optional
from ...utils.progress import ProgressCallback
from ..estimate import Estimate
from ..settings import EXTRA_SCORES
from .download import get_model_directory
from .metrics import Moments, compute_frechet_distance

CLIP, IMAGE_REWARD, BERT = "openai/clip-vit-base-patch32", "THUDM/ImageReward", "google-bert/bert-base-uncased"
BERT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
CLIP_FILES = (*BERT_FILES, "pytorch_model.bin", "preprocessor_config.json")

type Samples = Iterable[tuple[str, Tensor, Tensor]]  # a prompt, the contender's image, the baseline's of another seed
type ScoreFunction = Callable[[Samples], Estimate]


def _load_fid(_: ProgressCallback) -> ScoreFunction:
    torch_fidelity = import_optional("torch_fidelity", "torch-fidelity")
    inception = torch_fidelity.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])

    def compute_fid(samples: Samples) -> Estimate:
        features = torch.stack([inception(torch.stack(images).movedim(-1, 1))[0] for _, *images in samples], 1)
        return Estimate(compute_frechet_distance(Moments(features[:1]), Moments(features[1:])))

    return compute_fid


def _average_scores(score_image: Callable[[str, Image.Image], float]) -> ScoreFunction:
    @torch.inference_mode()
    def compute_mean(samples: Samples) -> Estimate:
        return Estimate.from_mean([score_image(prompt, Image.fromarray(image.numpy())) for prompt, image, _ in samples])

    return compute_mean


def _load_clip_score(progress: ProgressCallback) -> ScoreFunction:
    transformers, path = import_optional("transformers"), get_model_directory(CLIP, CLIP_FILES, progress)
    model, processor = transformers.CLIPModel.from_pretrained(path), transformers.CLIPProcessor.from_pretrained(path)
    max_length = model.config.text_config.max_position_embeddings

    def score_image(prompt: str, image: Image.Image) -> float:
        inputs = processor(text=[prompt], images=[image], return_tensors="pt", truncation=True, max_length=max_length)
        output = model(**inputs)
        return max(0, 100 * float(output.image_embeds @ output.text_embeds.T))

    return _average_scores(score_image)


def _load_image_reward(progress: ProgressCallback) -> ScoreFunction:
    from .image_reward import FILES, ImageReward

    tokenizer_directory = get_model_directory(BERT, BERT_FILES, progress)
    return _average_scores(ImageReward(get_model_directory(IMAGE_REWARD, FILES, progress), tokenizer_directory))


SCORE_LOADERS = dict(zip(EXTRA_SCORES, (_load_fid, _load_clip_score, _load_image_reward), strict=True))
