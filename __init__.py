"""ComfyUI-DDiT: faster FLUX and Wan sampling, with larger patches on the early steps."""

from .nodes import comfy_entrypoint

__all__ = ["comfy_entrypoint"]
