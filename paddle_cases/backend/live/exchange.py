"""Passes small objects between the ranks of a user's Paddle job."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from sameloss.suite.live.pieces import padded


class Exchange:
    def __init__(self, layers: Sequence[Any]) -> None:
        """Paddle's process group always uses the current device."""

    def gather(self, value: Any) -> list[Any]:
        """Paddle gathers objects only onto every rank. A pickle ignores what follows its end."""
        raw = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = paddle.to_tensor([raw.size], "int64")
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        found: list[Any] | None = [] if dist.get_rank() == 0 else None
        dist.gather(paddle.to_tensor(padded(raw, (longest.item(),))), found, 0)
        return [pickle.loads(each.numpy().tobytes()) for each in found or ()]

    def scatter(self, values: Sequence[Any]) -> Any:
        found: list[Any] = []
        dist.scatter_object_list(found, list(values) or None, 0)
        return found[0]

    def broadcast(self, value: Any) -> Any:
        found = [value]
        dist.broadcast_object_list(found, 0)
        return found[0]

    def store(self) -> Any:
        return dist.collective._default_store
