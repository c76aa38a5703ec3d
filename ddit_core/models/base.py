"""ModelFamily: the defaults for any flow model, and the lookup of a model's family."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import comfy.latent_formats
import comfy.model_base
import comfy.model_sampling
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..ops.resampler import DCTResampler
from ..ops.resize import build_area_matrix, get_spatial_shape, resize_latent
from ..ops.shapes import LatentLayout, get_token_grid
from ..planning.profile import ModelProfile, PowerSpectrum
from ..planning.types import Constraint, Feature, Plan, SamplingContext, UnsupportedStepError

FAMILY_ATTACHMENT = "ddit.family"  # a loader can attach a ModelFamily subclass to its model under this key
REFERENCES_KEY, DENOISE_MASK_KEY = "ref_latents", "denoise_mask"
MASK_PACK_SIZE = 8  # Fill and VACE hold an 8 x 8 block of mask pixels in 64 channels
# docs/method.md gives the source of each cost and spectrum.
IMAGE_COSTS, VIDEO_COSTS = {1: 1.0, 2: 0.29, 4: 0.15}, {1: 1.0, 2: 0.15, 4: 0.06}
CONSERVATIVE_SPECTRUM = PowerSpectrum(4 * 203.6, 1.92)  # without a measurement, assume four times FLUX.1's power
VAE_COST_TIMES_WEIGHTS = 3.6e9  # a VAE upscale costs this over the diffusion model's weight count
DEFAULT_VAE_COST = 0.3  # beside FLUX.1, and where the weight count is unknown
TINY_VAE_MAX_WEIGHTS, TINY_VAE_COST_FACTOR = 20e6, 0.1  # such as taef1
# The allowlist of sampling types: those that inherit all of these from CONST, so that x = (1 - sigma) x0 + sigma noise.
FLOW_METHODS = ("calculate_input", "calculate_denoised", "noise_scaling", "inverse_noise_scaling")
# ComfyUI 0.3.75 does not give a latent format's spatial and temporal ratios. These are the ones other than 8 and 4.
LATENT_FORMAT_RATIOS = {
    "Flux2": (16, 1), "Wan22": (16, 4), "LTXV": (32, 8), "Mochi": (8, 6), "HunyuanImage21": (32, 1),
    "HunyuanVideo15": (16, 4), "ChromaRadiance": (1, 1),
}  # fmt: skip

type Conds = Mapping[str, Any]  # the keyword arguments of BaseModel.apply_model
type ConditionMapper = Callable[[Any, "ConditionTransform"], Any]  # returns a model input with its parts transformed


@dataclass(frozen=True)
class ConditionTransform:
    """The functions to apply to the latents and to the masks within an image condition."""

    latent_channels: int
    map_latent: Callable[[Tensor], Tensor]
    map_mask: Callable[[Tensor, int], Tensor] = lambda mask, pack_size: mask


def map_latents(value: Tensor | list[Tensor], transform: ConditionTransform) -> Any:
    """Return `value` transformed. It holds latents concatenated along the channels, or is a list of such tensors."""
    if isinstance(value, list):
        return [map_latents(item, transform) for item in value]
    return torch.cat(list(map(transform.map_latent, value.split(transform.latent_channels, 1))), 1)


def map_masked_latents(value: Tensor, transform: ConditionTransform, latent_count: int = 1) -> Tensor:
    """Return `value` transformed. Its channels hold `latent_count` latents, and then an optional packed mask."""
    channels = latent_count * transform.latent_channels
    if value.shape[1] not in (channels, channels + MASK_PACK_SIZE**2):
        raise UnsupportedStepError(f"the image condition has an unknown layout of {value.shape[1]} channels")
    masks = [transform.map_mask(value[:, channels:], MASK_PACK_SIZE)] if value.shape[1] > channels else []
    return torch.cat([map_latents(value[:, :channels], transform), *masks], 1)


@dataclass(frozen=True)
class AdapterTargets:
    """The layers that a trained adapter wraps, as paths within the diffusion model, and what the trainer needs."""

    family_name: str  # stored in adapter files
    embed: str
    de_embed: str
    block_lists: tuple[str, ...]
    lora_pattern: str  # matches the linear layers that get a LoRA
    text_embed: str
    text_encoders: str  # for error messages
    training_cfg: float


class ModelFamily:
    """The properties of the ModelPatcher `model`. A subclass overrides what differs, and names its `model_classes`."""

    registry: ClassVar[dict[type, type["ModelFamily"]]] = {}
    model_classes: ClassVar[tuple[str, ...]] = ()  # in comfy.model_base
    condition_mappers: ClassVar[Mapping[str, ConditionMapper]] = {REFERENCES_KEY: map_latents}  # by input name
    placeholder_config: ClassVar[Mapping[str, Any]] = {}  # unet_config entries that only a model file provides
    profile = ModelProfile(CONSERVATIVE_SPECTRUM, IMAGE_COSTS)
    adapter_targets: AdapterTargets | None = None
    full_vae_cost: float | None = None  # replaces the estimate from the weight count

    def __init_subclass__(cls) -> None:
        names = [name for name in vars(cls).get("model_classes", ()) if hasattr(comfy.model_base, name)]
        cls.registry.update((getattr(comfy.model_base, name), cls) for name in names)

    def __init__(self, model: ModelPatcher, is_derived_model: bool = False) -> None:
        """A derived model has the family's inputs and costs, but not its measured spectrum or its adapters."""
        self.model, self.latent_format = model, model.model.latent_format
        spatial, temporal = LATENT_FORMAT_RATIOS.get(type(self.latent_format).__name__, (8, 4))
        self.temporal_downscale_ratio = getattr(self.latent_format, "temporal_downscale_ratio", temporal)
        self.profile = replace(
            self.profile,
            patch_size=self.patch_size or 1,
            pack_size=2 if isinstance(self.latent_format, comfy.latent_formats.Flux2) else 1,
            spatial_downscale_ratio=getattr(self.latent_format, "spacial_downscale_ratio", spatial),
        )
        if is_derived_model:
            self.profile, self.adapter_targets = replace(self.profile, spectrum=CONSERVATIVE_SPECTRUM), None

    @property
    def diffusion_model(self) -> Any:
        return get_diffusion_model(self.model.model)

    @property
    def patch_size(self) -> int | None:
        """The side of the diffusion model's square patches in latent cells, or None if it declares none."""
        owner = getattr(self.diffusion_model, "patchifier", self.diffusion_model)
        size = next(filter(None, (getattr(owner, name, 0) for name in ("patch_size", "patch_spatial", "patch"))), None)
        sides = set(size[-2:]) if isinstance(size, list | tuple) else {size}
        return side if len(sides) == 1 and isinstance(side := sides.pop(), int) else None

    @property
    def time_shift(self) -> float:
        middle_sigma = float(self.model.get_model_object("model_sampling").percent_to_sigma(0.5))
        return middle_sigma / (1 - middle_sigma) if 0 < middle_sigma < 1 else 1.0

    @property
    def latent_channels(self) -> int:
        return self.latent_format.latent_channels

    @property
    def has_spatial_layout(self) -> bool:
        """False if the latent packs video with audio, and the family cannot separate them."""
        return not type(self.latent_format).__name__.endswith("AV")

    @property
    def predicts_whole_steps(self) -> bool:
        """Whether the loaded model looks its step up in `sample_sigmas`, and predicts that step's mean velocity."""
        return False

    def get_flow_constraint(self) -> Constraint | None:
        """Return a constraint unless the model is sampled as a flow from noise."""
        sampling, name = type(self.model.get_model_object("model_sampling")), type(self.model.model).__name__
        flow = comfy.model_sampling.CONST
        if not issubclass(sampling, flow):
            return Constraint(Feature.ALL, f"{name} is not sampled as a flow model")
        if any(getattr(sampling, method) is not getattr(flow, method) for method in FLOW_METHODS):
            return Constraint(Feature.ALL, f"{name} starts from an image, or from its own kind of noise")
        return None

    def get_notes(self, plan: Plan) -> Iterator[str]:
        """Yield remarks on `plan` for the user."""
        yield from ()

    def get_expert_boundary(self, has_image_condition: bool) -> float:
        """Return the lowest sigma that a high-noise expert of this family was trained on."""
        return 0

    def get_latent_size(self, width: int, height: int, frame_count: int) -> tuple[int, ...]:
        """Return the size of the latent for one image or clip. A clip's first frame has its own latent frame."""
        ratio, is_video = self.profile.spatial_downscale_ratio, self.latent_format.latent_dimensions == 3
        length = [(frame_count - 1) // self.temporal_downscale_ratio + 1] if is_video else []
        return 1, self.latent_channels, *length, height // ratio, width // ratio

    def get_latent_layout(self, size: Sequence[int], stream_sizes: Sequence[Sequence[int]] = ()) -> LatentLayout:
        """Return the layout of an x of `size`. `stream_sizes` is ComfyUI's `latent_shapes`."""
        lengths = tuple(math.prod(stream[1:]) for stream in stream_sizes) if len(stream_sizes) > 1 else ()
        return LatentLayout((size[-2], size[-1]), math.prod(size[2:-2]), lengths)

    def estimate_condition_ratio(self, frame_count: int) -> float:
        """Return the usual size of an image condition over that of a latent with `frame_count` frames."""
        return 1

    def estimate_vae_cost(self, vae: Any = None, context: SamplingContext | None = None) -> float | None:
        """Return the cost in evaluations of one upscale through `vae` or the model's full VAE, or None if unusable."""
        if self.profile.spatial_downscale_ratio == 1:  # a pixel-space model
            return 0
        layers: Any = getattr(self.diffusion_model, "modules", tuple)()
        weight_count = sum(layer.in_features * layer.out_features for layer in layers if hasattr(layer, "in_features"))
        cost = VAE_COST_TIMES_WEIGHTS / weight_count if weight_count else DEFAULT_VAE_COST
        if vae and sum(weight.numel() for weight in vae.first_stage_model.parameters()) < TINY_VAE_MAX_WEIGHTS:
            return cost * TINY_VAE_COST_FACTOR
        return self.full_vae_cost or cost

    def encode_frames(self, vae: Any, frames: Tensor) -> Tensor:
        """Return the latent of `frames` [frames, height, width, channels], which `vae` has decoded from one item."""
        return vae.encode(frames)

    def get_latent_sigma(self, x: Tensor, sigma: Tensor, conds: Conds) -> Tensor:
        """Return the noise level of each part of `x`, shaped to broadcast over it. `sigma` has one value per item."""
        return sigma.float().reshape(-1, *[1] * (x.ndim - 1))

    def apply_low_resolution(
        self, apply_model: Callable[..., Tensor], resampler: DCTResampler, x: Tensor, sigma: Tensor, conds: Conds
    ) -> Tensor:
        """Return the denoised prediction for the full-resolution `x`, from `apply_model` at low resolution."""
        latent_sigma = self.get_latent_sigma(x, sigma, conds)
        model_input = resampler.downscale_input(x, latent_sigma)
        conds = self.downscale_conds(resampler, x, sigma, conds)
        denoised = apply_model(model_input, resampler.shift_sigma(sigma.float()), **conds)
        return resampler.upscale_denoised(x, latent_sigma, model_input, denoised)

    def downscale_conds(self, resampler: DCTResampler, x: Tensor, sigma: Tensor, conds: Conds) -> dict[str, Any]:
        """Return `conds` for the low-resolution form of `x`. Each image condition is downscaled by the same factor."""

        def downscale_part(part: Tensor, **options: Any) -> Tensor:
            return resize_latent(
                part, replace(resampler, shape=get_spatial_shape(part)).low_resolution_shape, **options
            )

        transform = ConditionTransform(
            x.shape[1],
            lambda latent: downscale_part(latent, pack_size=resampler.pack_size),
            lambda mask, pack_size: downscale_part(mask, kernel=build_area_matrix, pack_size=pack_size),
        )
        mappers = {name: mapper for name, mapper in self.condition_mappers.items() if conds.get(name) is not None}
        downscaled = {**conds, **{name: mapper(conds[name], transform) for name, mapper in mappers.items()}}
        if conds.get("attention_mask") is not None:
            downscaled["attention_mask"] = _downscale_attention_mask(conds["attention_mask"], resampler)
        if resampler.position_stride != 1:
            downscaled["transformer_options"] = _scale_positions(
                conds["transformer_options"], resampler.position_stride
            )
        return downscaled


def _downscale_attention_mask(mask: Tensor, resampler: DCTResampler) -> Tensor:
    """Return `mask` over text and image tokens, where each large patch takes the entries of its center token."""
    grid = get_token_grid(resampler.shape, resampler.patch_size)
    if mask.ndim <= 2 or not mask.shape[-1] == mask.shape[-2] > math.prod(grid):  # it covers only the text
        return mask
    lengths = zip(grid, get_token_grid(resampler.low_resolution_shape, resampler.patch_size), strict=True)
    rows, columns = ((2 * torch.arange(new, device=mask.device) + 1) * old // (2 * new) for old, new in lengths)
    text_length = mask.shape[-1] - math.prod(grid)
    image_indices = text_length + (rows[:, None] * grid[1] + columns).flatten()
    indices = torch.cat([torch.arange(text_length, device=mask.device), image_indices])
    return mask[..., indices[:, None], indices]


def _scale_positions(transformer_options: Conds, stride: int) -> dict[str, Any]:
    """Return `transformer_options` with token positions `stride` apart, combined with those of ScaleROPE."""
    rope = dict(transformer_options.get("rope_options") or {})
    for axis in "xy":
        scale = rope.get(f"scale_{axis}", 1.0)
        rope[f"scale_{axis}"] = scale * stride
        rope[f"shift_{axis}"] = rope.get(f"shift_{axis}", 0.0) + scale * (stride - 1) / 2
    return {**transformer_options, "rope_options": rope}


def get_diffusion_model(base_model: Any) -> Any:
    """Return the network of ComfyUI's `base_model`, also if another pack has compiled it in place."""
    return getattr(base_model.diffusion_model, "_orig_mod", base_model.diffusion_model)


def get_model_family(model: ModelPatcher) -> ModelFamily:
    """Return the family attached to `model`, or that of its nearest registered class, or the default one."""
    if family_class := model.get_attachment(FAMILY_ATTACHMENT):
        return family_class(model)
    model_class = next((parent for parent in type(model.model).__mro__ if parent in ModelFamily.registry), object)
    return ModelFamily.registry.get(model_class, ModelFamily)(model, model_class is not type(model.model))
