"""Summarises a rank's shards where they are. Only the summaries go to the host.

Each function takes many shards, so that a device is waited for only once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sameloss.common.state import fingerprints as sums
from sameloss.common.state.regions import Region
from sameloss.suite.live.protocol import Tensors


class Unordered(NamedTuple):
    """A sum of hashes, modulo 2**64, and how many they are. Both add up over shards."""

    total: int
    count: int  # type: ignore[assignment]


def fingerprints(tensors: Tensors, shards: Sequence[tuple[Any, Region]]) -> list[int]:
    """Sum each shard's bits, modulo 2**64, with a key for each place in the flattened whole.

    So the fingerprints of a tensor's shards add up to its own, and that of zeros is 0."""
    return [
        int(sums.fingerprint(tensors.bits(values), region)[:-1].sum()) for values, region in shards
    ]


def unordered(tensors: Tensors, shards: Sequence[Any]) -> list[Unordered]:
    """Hash each element by itself, whatever its place. Zeros do not count, as padding has them."""
    return [
        Unordered(
            sum(sums.unordered(piece) for piece in tensors.bits(values)) % 2**64,
            sum(int(np.count_nonzero(piece)) for piece in tensors.bits(values)),
        )
        for values in shards
    ]


def by_sample(tensors: Tensors, batch: Any) -> Unordered:
    """Hash each row of a batch by itself, whatever its place in the batch."""
    rows = [batch[index] for index in range(batch.shape[0])]
    marks = fingerprints(tensors, [(row, Region.all_of([math.prod(row.shape)])) for row in rows])
    return Unordered(sums.unordered(np.array(marks, np.uint64)), len(rows))


def samples(
    tensors: Tensors, shards: Sequence[tuple[Any, Region]], count: int
) -> list[dict[int, float]]:
    """Read up to `count` values from all over each whole tensor, as far as the shard has them.

    They go by their place in the flattened whole, and are the same ones in every layout."""
    found = []
    for values, region in shards:
        size = math.prod(region.whole)
        wanted = np.arange(0, size, max(1, -(-size // count)))
        inside = np.array(np.unravel_index(wanted, region.whole or (1,))).T - (region.offset or 0)
        box, (first, last) = region.box or (1,), region.flat or (0, math.prod(region.box))
        own = {
            int(place): int(np.ravel_multi_index(tuple(at), box))
            for place, at in zip(wanted, inside, strict=True)
            if (at >= 0).all() and (at < box).all()
        }
        found.append(
            {
                place: tensors.numbers(values, slice(at - first, at - first + 1))[0]
                for place, at in own.items()
                if first <= at < last
            }
        )
    return found
