"""Reads every value of a checkpoint, and checks every checksum."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.formats.views import Advance, Extent, View
from sameloss.common.checkpoint.inspection import numbers
from sameloss.common.errors import CheckpointError


@dataclass
class Health:
    """What one tensor holds."""

    nan: int = 0
    infinite: int = 0
    is_zero: bool = False
    files: dict[Path, None] = field(default_factory=dict)  # those with a value that is not finite


def scan(contents: Contents, advance: Advance) -> tuple[dict[str, Health], list[str]]:
    """The health of each tensor that can be read, and the damage."""
    health, damage, failed = {}, [], set()
    for name, tensor in contents.tensors.items():
        try:
            health[name] = _health(tensor, advance, contents.unset)
        except CheckpointError as error:
            damage.append(f"{error}, in {name}")
            failed |= {s.array.extent for s in tensor.shards if isinstance(s.array, View)}
    for record in contents.records:
        try:
            if record not in failed:
                record.verify()
        except CheckpointError as error:
            damage.append(str(error))
    return health, damage


def _health(tensor: StoredTensor, advance: Advance, unset: set[Extent]) -> Health:
    health, counted = Health(is_zero=bool(tensor.size)), set()
    for shard in tensor.shards:
        nan = infinite = 0
        is_set = not (isinstance(shard.array, View) and shard.array.extent in unset)
        for block in shard.array.blocks():
            advance(block.nbytes)
            top = numbers.largest(block, tensor.dtype)
            health.is_zero &= top == 0
            if is_set and not math.isfinite(top):
                values = numbers.typed(block, tensor.dtype)
                with np.errstate(invalid="ignore"):
                    nan += int(np.isnan(values).sum())
                    infinite += int(np.isinf(values).sum())
        if (nan or infinite) and isinstance(shard.array, View):
            health.files[shard.array.extent.path] = None
        if (shard.region, nan, infinite) not in counted:  # a replica's copy counts once
            counted.add((shard.region, nan, infinite))
            health.nan, health.infinite = health.nan + nan, health.infinite + infinite
    return health
