"""Passes small objects between the ranks of a user's Torch job."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class Exchange:
    def __init__(self, layers: Sequence[Any]) -> None:
        # NCCL sends objects through the current device, which a trainer need not have set.
        own = (each.device for layer in layers for each in layer.parameters() if each.is_cuda)
        self._device = next(own, -1)  # a negative one changes nothing

    def gather(self, value: Any) -> list[Any]:
        found = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        with torch.cuda.device(self._device):
            dist.gather_object(value, found, 0)
        return found or []

    def scatter(self, values: Sequence[Any]) -> Any:
        found = [None]
        with torch.cuda.device(self._device):
            dist.scatter_object_list(found, list(values) or None, 0)
        return found[0]

    def broadcast(self, value: Any) -> Any:
        found = [value]
        with torch.cuda.device(self._device):
            dist.broadcast_object_list(found, 0)
        return found[0]

    def store(self) -> Any:
        return dist.distributed_c10d._get_default_store()
