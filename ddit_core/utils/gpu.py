"""Detects a GPU. As a script, it exits with 0 if there is one."""


def has_gpu() -> bool:
    import torch

    if hasattr(torch, "accelerator"):  # from torch 2.6
        return torch.accelerator.is_available()
    return torch.cuda.is_available() or torch.backends.mps.is_available() or torch.xpu.is_available()


if __name__ == "__main__":
    raise SystemExit(not has_gpu())
