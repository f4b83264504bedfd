"""Cutting whole tensors into the shards that ranks hold, and merging them back."""

from __future__ import annotations

import math
from collections.abc import Iterable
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

    @cached_property
    def shape(self) -> Shape:
        return (self.flat[1] - self.flat[0],) if self.flat else self.box

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def canonical_shape(self) -> Shape:
        return self.whole[::-1] if self.transposed else self.whole

    def cut(self, canonical: Array) -> Array:
        view = self._view(canonical)
        return np.array(view.flat[slice(*self.flat)] if self.flat else view, order="C")

    def paste(self, canonical: Array, values: Array) -> None:
        if self.flat:
            self._view(canonical).flat[slice(*self.flat)] = values
        else:
            self._view(canonical)[...] = values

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
    whole = next(iter(distinct)).whole
    if len(ranges) == 1:
        return all(box.box == whole and not any(box.offset) for box in ranges)
    low = np.array([box.offset for box in ranges])
    high = low + np.array([box.box for box in ranges])
    overlaps = sum(((a < high) & (low < b)).all(1).sum() for a, b in zip(low, high, strict=True))
    inside = bool((low >= 0).all() and (high <= whole).all())
    return inside and overlaps == len(low) and sum(box.size for box in ranges) == math.prod(whole)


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
