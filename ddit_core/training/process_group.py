"""Data-parallel training on several GPUs or machines."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class ProcessGroup(NamedTuple):
    rank: int = 0
    world_size: int = 1

    @torch.no_grad()
    def average_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each of `tensors` in place with its mean over the processes."""
        if self.world_size > 1:
            flattened = torch.cat([tensor.flatten() for tensor in tensors]) / self.world_size
            torch.distributed.all_reduce(flattened)
            for tensor, mean in zip(tensors, flattened.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))
