"""Decides each step's patch scale and whether the model runs. It imports neither torch nor ComfyUI."""
