"""FLUX.1 with Fill, Canny, Depth and Kontext. FLUX.2 and Chroma derive from it."""

from ..planning.profile import ModelProfile, PowerSpectrum
from .base import IMAGE_COSTS, REFERENCES_KEY, AdapterTargets, ModelFamily, map_latents, map_masked_latents


class FluxFamily(ModelFamily):
    model_classes = ("Flux",)
    profile = ModelProfile(PowerSpectrum(203.6, 1.92), IMAGE_COSTS)  # the spectrum is the SPEED paper's
    condition_mappers = {"c_concat": map_masked_latents, REFERENCES_KEY: map_latents}
    adapter_targets: AdapterTargets = AdapterTargets(
        family_name="FLUX",
        embed="img_in",
        de_embed="final_layer.linear",
        block_lists=("double_blocks", "single_blocks"),
        lora_pattern=r"double_blocks\.\d+\.(img|txt)_mlp\.[02]|single_blocks\.\d+\.linear[12]",
        text_embed="txt_in",
        text_encoders="clip_l and t5xxl, loaded with the type flux",
        training_cfg=1,
    )
