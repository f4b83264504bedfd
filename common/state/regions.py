"""Cutting whole tensors into the shards that ranks hold, and merging them back."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Array, Shape


@dataclass(frozen=True)
class Region:
    """The part of a tensor that a shard covers, in the framework's own orientation."""

    whole: Shape  # the shape of the full tensor
    offset: Shape  # where the box starts in it
    box: Shape  # the shape of the box
    flat: tuple[int, int] | None = None  # if set, only this range of the flattened box
    transposed: bool = False  # whether the framework stores the canonical tensor transposed

    @classmethod
    def all_of(cls, shape: Iterable[int], transposed: bool = False) -> Region:
        whole = tuple(shape)
        return cls(whole, (0,) * len(whole), whole, None, transposed)

    def chunk(self, axis: int, index: int, count: int) -> Region:
        """One of `count` chunks, sized by rounding up: the last ones may be short or empty."""
        size = math.ceil(self.box[axis] / count)
        start, stop = (min(edge * size, self.box[axis]) for edge in (index, index + 1))
        offset, box = list(self.offset), list(self.box)
        offset[axis] += start
        box[axis] = stop - start
        return replace(self, offset=tuple(offset), box=tuple(box))

    def in_blocks(self, axis: int, count: int) -> Region:
        """See an uncut axis as two: `count` blocks, and the inside of one."""

        def spread(shape: Shape, *sizes: int) -> Shape:
            return (*shape[:axis], *sizes, *shape[axis + 1 :])

        sizes = count, self.whole[axis] // count
        whole, box = spread(self.whole, *sizes), spread(self.box, *sizes)
        return replace(self, whole=whole, offset=spread(self.offset, 0, 0), box=box)

    def run(self, first: int, count: int) -> Region:
        """`count` of its values in a row, from number `first` on."""
        start = (self.flat or (0,))[0] + first
        return self if count == self.size else replace(self, flat=(start, start + count))

    @cached_property
    def shape(self) -> Shape:
        return (self.flat[1] - self.flat[0],) if self.flat else self.box

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def canonical_shape(self) -> Shape:
        return self.whole[::-1] if self.transposed else self.whole

    @property
    def start(self) -> int | None:
        """Where the shard begins in the flattened tensor, if it is one unbroken run of that."""
        if self.transposed or self.box[1:] != self.whole[1:]:
            return None
        return sum(self.offset[:1]) * math.prod(self.whole[1:]) + (self.flat or (0,))[0]

    def as_run(self, values: Array, skipped: int = 0) -> tuple[int, Array]:
        """Place a shard's values, from number `skipped` on, in the flattened canonical tensor.

        Return where their run starts, and the run. It has zeros for other shards' values."""
        if (start := self.start) is not None:
            return start + skipped, values.reshape(-1)
        width = math.prod(self.box[1:])
        top, left = divmod((self.flat or (0,))[0] + skipped, width)
        rows = np.zeros((math.ceil((left + values.size) / width), *self.box[1:]), values.dtype)
        rows.reshape(-1)[left : left + values.size] = values.reshape(-1)
        offset = (self.offset[0] + top, *self.offset[1:])
        if self.transposed:
            rows, offset = rows.T, offset[::-1]
        run = np.zeros((len(rows), *self.canonical_shape[1:]), values.dtype)
        Region(run.shape, (0, *offset[1:]), rows.shape).paste(run, rows)
        return offset[0] * run[0].size, run.reshape(-1)

    def cut(self, canonical: Array) -> Array:
        view = self._view(canonical)
        return np.array(view.flat[slice(*self.flat)] if self.flat else view, order="C")

    def paste(self, canonical: Array, values: Array) -> None:
        view = self._view(canonical)
        if not self.flat:
            view[...] = values
        elif view.flags.c_contiguous and values.ndim < 2:  # many times faster than `flat`
            view.reshape(-1)[slice(*self.flat)] = values
        else:
            view.flat[slice(*self.flat)] = values

    def _view(self, canonical: Array) -> Array:
        return (canonical.T if self.transposed else canonical)[self._edges or ...]

    @cached_property
    def _edges(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.box, strict=True))


class Shard(NamedTuple):
    key: str
    region: Region
    values: Array

    @classmethod
    def whole(cls, key: str, values: Array | float) -> Shard:
        array = np.asarray(values)
        return cls(key, Region.all_of(array.shape), array)


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the offsets and shapes of the few boxes that make up a flat range, in order."""
    inner = math.prod(shape[1:])
    while start < stop:
        index, left = divmod(start, inner)
        if not left and (count := (stop - start) // inner):
            yield (index, *(0 for _ in shape[1:])), (count, *shape[1:])
            start += count * inner
        else:
            right = min(inner, left + stop - start)
            for offset, box in flat_boxes(shape[1:], left, right):
                yield (index, *offset), (1, *box)
            start += right - left


def covers(regions: Iterable[Region]) -> bool:
    """Whether the distinct regions of one tensor lie inside it and fill it without overlap."""
    return _covers(frozenset(region for region in regions if region.size))


@lru_cache(maxsize=4096)  # a layout cuts most tensors in one of a few ways
def _covers(distinct: frozenset[Region]) -> bool:
    if not distinct or len({region.whole for region in distinct}) > 1:
        return False
    ranges: dict[Region, list[tuple[int, int]]] = {}
    for region in distinct:
        ranges.setdefault(replace(region, flat=None), []).append(region.flat or (0, region.size))
    for box, parts in ranges.items():
        starts, stops = zip(*sorted(parts), strict=True)
        if (0, *stops) != (*starts, box.size):
            return False
    # With each edge moved to a random place, the volumes add up only if the boxes tile the whole.
    draw = random.Random(0)
    places: dict[tuple[int, int], int] = defaultdict(lambda: draw.getrandbits(64))

    def volume(box: Region) -> int:
        edges = enumerate(zip(box.offset, box.box, strict=True))
        return math.prod(places[axis, at + max(n, 0)] - places[axis, at] for axis, (at, n) in edges)

    return sum(map(volume, ranges)) == volume(Region.all_of(next(iter(distinct)).whole))


def merge(shards: Iterable[Shard]) -> Array:
    """The whole tensor, in canonical orientation. The shards must cover it."""
    whole = None
    for _, region, values in shards:
        if whole is None:
            if region.shape == region.whole and not region.transposed:
                return values
            whole = np.empty(region.canonical_shape, values.dtype)
        region.paste(whole, values)
    if whole is None:
        raise ValueError("no shards to merge")
    return whole
