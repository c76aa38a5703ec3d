"""The frozen model, which samples the training targets and evaluates the adapter."""

import math
from collections.abc import Iterable
from typing import Any

import comfy.model_base
import comfy.model_management
import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from comfy.samplers import sampler_object
from node_helpers import conditioning_set_values
from torch import Tensor

from ..adapter.adapted_model import (
    AdaptedModel,
    find_adapter_problem,
    get_adapter_targets,
    get_architecture,
    get_compute_dtype,
)
from ..adapter.layers import Adapter
from ..adapter.model_fingerprint import sample_biases
from ..models.base import get_diffusion_model, get_model_family
from ..ops.resampler import DCTResampler
from ..ops.resize import get_spatial_shape
from ..planning.sigmas import get_simple_sigmas
from ..planning.types import ImageConditionInfo, SamplerInfo, SamplerKind
from ..sampling.context import build_model_context
from ..sampling.denoiser import WRAPPER_KEY, get_named_conds
from ..sampling.text_encoder import encode_prompts
from ..sampling.vae import validate_vae
from ..sampling.wrapper import remove_ddit
from ..utils.errors import DDiTError
from .data import TRAJECTORY_STEP_COUNT, Example, Target, TrajectoryRequest
from .differentiable import apply_pytorch_attention, build_training_wrappers, make_differentiable
from .settings import TrainingSettings


def remove_approximations(model: ModelPatcher) -> ModelPatcher:
    """Return a clone of `model` without the patches that can approximate, skip or tile an evaluation.

    LoRAs (weight patches and injections), the time shift and the RoPE scaling are kept. Callbacks are removed because
    they can reinstall an option during sampling, as BlockSparseAttention's ON_PREPARE_STATE callback does.
    """
    model = remove_ddit(model)
    if getattr(model, "is_dynamic", bool)():
        model = model.clone(disable_dynamic=True)
    model.wrappers, model.callbacks = {}, {}
    for name, patch in list(model.object_patches.items()):
        if callable(patch) and name != "model_sampling" and not hasattr(patch, "weight"):  # a function or a block
            del model.object_patches[name]
    rope = model.model_options["transformer_options"].get("rope_options")
    model.model_options = {"transformer_options": {"rope_options": rope} if rope else {}}
    return model


class Teacher:
    def __init__(self, model: ModelPatcher, clip: Any, settings: TrainingSettings, vae: Any = None) -> None:
        self.family = family = get_model_family(model)
        if problem := find_adapter_problem(family):
            raise DDiTError(f"Cannot train an adapter for this model: {problem}.")
        self.model, self.clip, self.settings = remove_approximations(model), clip, settings
        self.architecture, self.targets = get_architecture(family), get_adapter_targets(family)
        self.cfg, self.shift = settings.cfg or self.targets.training_cfg, family.time_shift
        self.device, self.dtype = model.load_device, get_compute_dtype(model.model)
        self.vae, self.bias_sample = vae and validate_vae(model, vae), sample_biases(family)
        sampler = SamplerInfo("euler", SamplerKind.DETERMINISTIC)
        sigmas = get_simple_sigmas(TRAJECTORY_STEP_COUNT, self.shift)
        size = family.get_latent_size(settings.width, settings.height, settings.frames)
        self.context = build_model_context(family, sampler, sigmas, size, ImageConditionInfo())
        self.reserved_bytes = 0  # the device memory that training has yet to allocate, besides activations
        self.conditionings: dict[str, Any] = {}  # by prompt
        self.adapted_models: dict[int, AdaptedModel] = {}  # by patch scale

    def check_text_only(self) -> None:
        """Raise DDiTError if the model needs an image condition, which would be blank in every trajectory."""
        base, model = self.architecture, self.model.model
        if base.input_channels > base.latent_channels or isinstance(model, comfy.model_base.WAN21_Vace):
            raise DDiTError(
                f"Cannot train an adapter for this model: {type(model.model_config).__name__} needs an input "
                "image or video, and the trainer has only prompts. Sample it with built-in."
            )

    def encode_prompts(self, prompts: Iterable[str]) -> None:
        """Add `prompts` and the empty prompt to `conditionings`."""
        missing = [prompt for prompt in ("", *prompts) if prompt not in self.conditionings]
        for prompt, conditioning in encode_prompts(self.clip, missing).items():
            self.conditionings[prompt] = conditioning_set_values(conditioning, {"guidance": self.settings.guidance})

    @torch.inference_mode()
    def sample_latent(self, request: TrajectoryRequest, sampler_name: str) -> Tensor:
        size = self.family.get_latent_size(request.width, request.height, self.settings.frames)
        noise = torch.randn(size, generator=torch.Generator().manual_seed(request.seed))
        return comfy.sample.sample_custom(
            self.model, noise, request.cfg, sampler_object(sampler_name), torch.tensor(request.sigmas),
            self.conditionings[request.prompt], self.conditionings[""], torch.zeros(size), disable_pbar=True,
            seed=request.seed,
        )  # fmt: skip

    def sample_trajectory(self, request: TrajectoryRequest) -> list[Example]:
        """Return one example per step of `request`, on the CPU. The model is left loaded for training."""
        targets: dict[int, list[Target]] = {0: [], 1: []}  # by cond index: ComfyUI's call order depends on free memory

        def record_call(executor: WrapperExecutor, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            denoised, conds = executor(x, sigma, *args, **kwargs), get_named_conds(args, kwargs)
            with torch.inference_mode(False):
                for index, cond_index in enumerate(conds.pop("transformer_options")["cond_or_uncond"]):
                    steps = targets[cond_index]  # the conds are equal at every step, so the steps share one copy
                    inputs = steps[0].conds if steps else {name: _copy_item(conds[name], index) for name in conds}
                    steps.append(Target._make([*(_copy_item(value, index) for value in (x, sigma, denoised)), inputs]))
            return denoised

        self.adapted_models.clear()  # sampling may move the weights
        self.model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, WRAPPER_KEY, record_call)
        try:
            size = self.sample_latent(request, "euler").shape
        finally:
            self.model.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, WRAPPER_KEY)
        with torch.inference_mode():
            comfy.model_management.load_models_gpu([self.model], memory_required=self._estimate_memory(size))
        return list(zip(*filter(None, targets.values()), strict=True))

    def _estimate_memory(self, latent_size: tuple[int, ...]) -> float:
        """Return `reserved_bytes` plus the bytes of a batch's 16-bit activations at 2p, with 512 text tokens."""
        token_count = self.settings.batch_size * (math.prod(latent_size[2:]) / 16 + 512)
        block_count = len(self.architecture.lora_layers) / 2
        tensor_count = block_count + 60 if self.settings.gradient_checkpointing else 30 * block_count
        return token_count * 2 * self.architecture.hidden_size * tensor_count + self.reserved_bytes

    def apply_low_resolution(self, target: Target, patch_scale: int, adapter: Adapter | None) -> Tensor:
        """Return the denoised prediction for `target` at `patch_scale`. An `adapter` of None is `built-in`."""
        x, sigma, model = target.x.to(self.device), target.sigma.to(self.device), self.model.model
        conds = {name: cond.to(self.device) if torch.is_tensor(cond) else cond for name, cond in target.conds.items()}
        options = self.model.model_options["transformer_options"]
        conds["transformer_options"] = options | {"optimized_attention_override": apply_pytorch_attention}
        if adapter is None:
            resampler = DCTResampler(get_spatial_shape(x), patch_scale, self.architecture.patch_size)
            return self.family.apply_low_resolution(model.apply_model, resampler, x, sigma, conds)
        if patch_scale not in self.adapted_models:
            block_lists = self.targets.block_lists if self.settings.gradient_checkpointing else ()
            wrappers = build_training_wrappers(get_diffusion_model(model), block_lists)
            model, layers = make_differentiable(model, self.device), adapter.scale_layers[patch_scale]
            self.adapted_models[patch_scale] = AdaptedModel(model, self.family, layers, wrappers)
        resampler = adapter.create_resampler(get_spatial_shape(x), patch_scale)
        return self.adapted_models[patch_scale](resampler, x, sigma, conds)


def _copy_item(value: Any, index: int) -> Any:
    """Return a CPU copy of the batch item `index` of `value`, or `value` if it is not a tensor."""
    return value[index : index + 1].to("cpu", copy=True) if isinstance(value, Tensor) else value
