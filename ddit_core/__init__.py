"""DDiT in plain PyTorch. Only the `host` subpackage imports ComfyUI."""
