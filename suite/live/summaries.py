"""Summarises a rank's shards where they are. Only the summaries go to the host.

Each function takes many shards, so that a device is waited for only once. For NumPy's arrays, pass
ARRAYS in place of a framework's `Tensors`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state import fingerprints as sums
from sameloss.common.state.cuts import flat_range
from sameloss.common.state.fingerprints import Unordered as Unordered
from sameloss.common.state.integers import HOST, TYPES, Integers, constant, joined
from sameloss.common.state.regions import Region
from sameloss.suite.live.pieces import PIECE

Summary = TypeVar("Summary")


class Source(Protocol):
    def integers(self, part: Any, /) -> Integers: ...


class _Arrays:
    def integers(self, _array: Any) -> Integers:
        return HOST


ARRAYS = _Arrays()


def fingerprints(tensors: Source, shards: Sequence[tuple[Any, Region]]) -> list[int]:
    """Sum each shard's bits, modulo 2**64, with a key for each place in the flattened whole.

    So the fingerprints of a tensor's shards add up to its own, and that of zeros is 0."""
    return _by_device(sums.fingerprints, [tensors.integers(each) for each, _ in shards], shards)


def unordered(tensors: Source, shards: Sequence[Any]) -> list[Unordered]:
    """Hash each element by itself, whatever its place. Zeros do not count, as padding has them."""
    return _by_device(sums.unordered, [tensors.integers(each) for each in shards], shards)


def by_sample(tensors: Source, batch: Any) -> Unordered:
    """Hash each row of a batch by itself, whatever its place in the batch."""
    on = tensors.integers(batch)
    with on.in_use():
        return sums.by_sample(on, batch)


def samples(
    tensors: Source, shards: Sequence[tuple[Any, Region]], count: int
) -> list[dict[int, float]]:
    """Read up to `count` values from all over each whole tensor, as far as the shard has them.

    They go by their place in the flattened whole, and are the same ones in every layout. A complex
    tensor gives none."""
    read = functools.partial(_samples, count=count)
    return _by_device(read, [tensors.integers(each) for each, _ in shards], shards)


def _by_device(
    summarise: Callable[[Integers, Sequence[Any]], list[Summary]],
    devices: Sequence[Integers],
    shards: Sequence[Any],
) -> list[Summary]:
    found = {}
    for on in dict.fromkeys(devices):
        own = [shard for shard, device in zip(shards, devices, strict=True) if device is on]
        with on.in_use():
            found[on] = iter(summarise(on, own))
    return [next(found[on]) for on in devices]


def _samples(
    on: Integers, shards: Sequence[tuple[Any, Region]], count: int
) -> list[dict[int, float]]:
    found: list[dict[int, float]] = [{} for _ in shards]
    by_type = defaultdict(list)
    for index, (tensor, region) in enumerate(shards):
        if (places := sampled_places(region, count)[0]) and not _is_complex(tensor.dtype):
            by_type[tensor.dtype].append((index, places, _taken(on, on.of(tensor), region, count)))
    if not by_type:
        return found
    taken = [joined(on, [bits for _, _, bits in each]) for each in by_type.values()]
    fetched, done = on.fetch(joined(on, [on.widen(each) for each in taken])), 0
    for (dtype, members), bits in zip(by_type.items(), taken, strict=True):
        own = fetched[done : done + bits.shape[0]].astype(TYPES[on.width(bits)])
        values, done = iter(on.numbers(own, dtype)), done + len(own)
        for index, places, _ in members:
            found[index] = dict(zip(places, values, strict=False))
    return found


def _taken(on: Integers, values: Any, region: Region, count: int) -> Any:
    if region.size <= PIECE or on.is_contiguous(values):
        return on.take(values, constant(on, _own_places, region, count))
    places = _own_places(region, count).tolist()
    return joined(on, [flat_range(on, values, at, at + 1) for at in places])


@functools.cache
def _is_complex(dtype: Any) -> bool:
    return "complex" in str(dtype).lower()


@functools.lru_cache(4096)
def sampled_places(region: Region, count: int) -> tuple[list[int], Array]:
    """Find the sampled places that a shard has: in the flattened whole, and in the shard."""
    if not region.size:
        return [], np.zeros(0, np.int64)
    size, box = math.prod(region.whole), region.box or (1,)
    wanted = np.arange(0, size, -(-size // count))
    inside = np.array(np.unravel_index(wanted, region.whole or (1,))).T - (region.offset or 0)
    is_inside = ((inside >= 0) & (inside < box)).all(axis=1)
    own = np.ravel_multi_index(tuple(inside[is_inside].T), box) - (region.flat or (0,))[0]
    is_held = (own >= 0) & (own < region.size)
    return wanted[is_inside][is_held].tolist(), np.asarray(own, np.int64)[is_held]


def _own_places(region: Region, count: int) -> Array:
    return sampled_places(region, count)[1]
