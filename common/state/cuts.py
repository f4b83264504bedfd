"""Cuts a shard into pieces of bounded size, and places each in the rows of its flattened whole."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from sameloss.common.arrays import Shape
from sameloss.common.state.integers import Integers, joined
from sameloss.common.state.regions import Region, flat_boxes


class Cut(NamedTuple):
    """Some consecutive values of a shard. With zeros for all others, they fill whole rows."""

    start: int  # in the flattened shard
    stop: int
    gaps: Region | None  # how they lie in a run of the whole, unless they fill that run
    margin: int  # how far into its first row the run begins
    first_row: int
    rows: int


def cuts(region: Region, row: int, most_rows: int) -> list[Cut]:
    """Cut a shard, for rows of `row` elements. A cut with gaps may have one row too many."""
    found, done = [], 0
    for start, part in _runs(region, row, row * most_rows):
        first, margin = divmod(start, row)
        rows = -(-(margin + math.prod(part.whole)) // row)
        gaps = None if part.box == part.whole else part
        found.append(Cut(done, done + part.size, gaps, margin, first, rows))
        done += part.size
    return found


def in_rows(on: Integers, values: Any, count: int, cut: Cut, row: int) -> Any:
    """Lay out the same cut of `count` shards, whose values follow each other, as a matrix."""
    length = cut.stop - cut.start
    if cut.gaps:
        values, length = _padded(on, values, count, cut.gaps), math.prod(cut.gaps.whole)
    if length < cut.rows * row:
        values = _padded(on, values, count, Region((cut.rows * row,), (cut.margin,), (length,)))
    return values.reshape((count * cut.rows, row))


def flat_range(on: Integers, values: Any, start: int, stop: int) -> Any:
    """Slice a tensor as if it were flat. Of a strided one, only that range is copied."""
    shape = tuple(values.shape)
    if stop - start == math.prod(shape):
        return values if len(shape) == 1 else values.reshape((-1,))
    if on.is_contiguous(values):
        return values.reshape((-1,))[start:stop]
    parts = [values[_slices(*each)].reshape((-1,)) for each in flat_boxes(shape, start, stop)]
    return joined(on, parts)


def _padded(on: Integers, values: Any, count: int, region: Region) -> Any:
    whole = on.zeros((count, *region.whole), values)
    whole[(slice(None), *_slices(region.offset, region.box))] = values.reshape((count, *region.box))
    return whole


def _slices(offset: Shape, box: Shape) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offset, box, strict=True))


def _runs(region: Region, row: int, limit: int) -> Iterator[tuple[int, Region]]:
    """Yield where each run starts in the whole, and which part of it the shard has."""
    if not region.size:
        return
    if (start := region.start) is not None:
        # The ragged ends go by themselves, so that all else is read where it lies.
        stop = start + region.size
        body = range(start + -start % row, stop - stop % row, limit)
        edges = sorted({start, *body, body.stop, stop}) if body else [start, stop]
        yield from ((a, Region.all_of([b - a])) for a, b in itertools.pairwise(edges))
    elif region.flat:
        for offset, box in flat_boxes(region.box, *region.flat):
            moved = tuple(a + b for a, b in zip(region.offset, offset, strict=True))
            yield from _runs(replace(region, offset=moved, box=box, flat=None), row, limit)
    else:
        inner = Region(region.whole[1:], region.offset[1:], region.box[1:])
        size, top, bottom = (
            math.prod(inner.whole),
            region.offset[0],
            region.offset[0] + region.box[0],
        )
        step = max(1, limit // size)
        for index in range(top, bottom, step):
            if (count := min(step, bottom - index)) == 1:
                yield from ((index * size + at, part) for at, part in _runs(inner, row, limit))
            else:
                part = Region((count, *inner.whole), (0, *inner.offset), (count, *inner.box))
                yield index * size, part
