"""Releases the device state that ComfyUI otherwise keeps until a node ends."""

import sys

import comfy.model_management


def release_cuda_graphs() -> None:
    """Drop the captured CUDA graphs, the allocation graph and the weight prefetch queues.

    ComfyUI replays a block's CUDA graph without comparing shapes, and a failed model call can leave the allocation
    graph open. Call this when the latent size changes, and before a retry. ComfyUI 0.3.75 has none of the three.
    """
    if model_prefetch := sys.modules.get("comfy.model_prefetch"):
        model_prefetch.cleanup_prefetch_queues()


def release_sampling_state() -> None:
    """Clean up as ComfyUI's executor does after a node. A node that samples repeatedly calls this after each run."""
    release_cuda_graphs()
    if hasattr(comfy.model_management, "cleanup_ephemeral_models"):
        comfy.model_management.cleanup_ephemeral_models()
