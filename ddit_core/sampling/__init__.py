"""Runs a plan inside ComfyUI's sampling, through wrappers."""
