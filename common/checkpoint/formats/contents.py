"""A native checkpoint as the reader of its format presents it, without the framework."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.errors import CheckpointError
from sameloss.common.recording.shards import Region, Shard, covers, merge


@dataclass(frozen=True)
class StoredShard:
    region: Region
    read: Callable[[], Array]


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: Shape
    shards: tuple[StoredShard, ...]

    def read(self) -> Array:
        return merge(Shard("", s.region, s.read().reshape(s.region.shape)) for s in self.shards)


@dataclass(frozen=True)
class Contents:
    """Tensors under the checkpoint's own names, and the names of its other entries."""

    tensors: dict[str, StoredTensor]
    objects: tuple[str, ...] = ()

    def require_complete(self, folder: Path) -> None:
        for name, tensor in self.tensors.items():
            if 0 not in tensor.shape and not covers(shard.region for shard in tensor.shards):
                raise CheckpointError(f"{folder} lacks a shard of {name}")


def scalar(value: Callable[[], int]) -> StoredTensor:
    """Make a stored integer whose value is computed only when it is read."""
    shard = StoredShard(Region.all_of(()), lambda: np.array(value(), np.int64))
    return StoredTensor("int64", (), (shard,))
