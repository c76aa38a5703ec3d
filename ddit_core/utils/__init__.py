"""Errors, files, settings and prompts, and ComfyUI's start-up. Nothing here imports torch at import time."""
