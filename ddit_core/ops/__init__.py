"""Tensor and sigma arithmetic, without ComfyUI. `flow` and `shapes` do not import torch."""
