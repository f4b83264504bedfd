"""Finds where a library has put each value of a checkpoint, by the values alone.

Libraries rename, transpose, fuse, stack and split tensors as they load them. If no two values of
the checkpoint are equal, each live element shows where it came from. So this needs no rule for
any model or layout, and it does not trust the library's own description of its shards.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.state.regions import Region, Shard


class Piece(NamedTuple):
    """A box of one of the checkpoint's tensors, and where a live tensor holds it."""

    name: str
    region: Region
    elements: Array  # indices into the flattened live tensor, in the shape of the box


def distinct(tensors: Tensors) -> Tensors:
    """Move equal float32 values apart, each by a few units in the last place."""
    flat = np.concatenate([values.ravel() for values in tensors.values()]).astype(np.float32)
    order = np.argsort(flat.view(np.int32), kind="stable")
    ranks = np.arange(flat.size)
    flat.view(np.int32)[order] = np.maximum.accumulate(flat.view(np.int32)[order] - ranks) + ranks
    parts = np.split(flat, np.cumsum([values.size for values in tensors.values()])[:-1])
    return {name: p.reshape(tensors[name].shape) for name, p in zip(tensors, parts, strict=True)}


class Places:
    """Maps the tensors that one rank has just loaded, by their live names, to the checkpoint's."""

    def __init__(self, checkpoint: Tensors, live: Tensors) -> None:
        self.pieces: dict[str, list[Piece]] = {}
        self.strays: set[str] = set()  # the live tensors that hold values from elsewhere
        names, sizes = list(checkpoint), [values.size for values in checkpoint.values()]
        starts, owners = np.cumsum([0, *sizes]), np.repeat(np.arange(len(names)), sizes)
        flat = np.concatenate([values.ravel() for values in checkpoint.values()])
        order = np.argsort(flat)
        ascending = flat[order]
        for live_name, values in live.items():
            held = np.flatnonzero(values)  # zeros are padding
            wanted = values.ravel()[held]
            found = order[np.searchsorted(ascending, wanted).clip(max=flat.size - 1)]
            if (flat[found] != wanted).any() or (values.size and not held.size):
                self.strays.add(live_name)
                continue
            self.pieces[live_name] = []
            for owner in np.unique(owners[found]):
                own, elements = owners[found] == owner, np.full(checkpoint[names[owner]].shape, -1)
                elements.flat[found[own] - starts[owner]] = held[own]
                for offset, box in _boxes(elements >= 0):
                    region = Region(elements.shape, offset, box)
                    self.pieces[live_name].append(Piece(names[owner], region, region.cut(elements)))

    def shards(self, live_name: str, values: Array, key: Callable[[str], str]) -> Iterator[Shard]:
        """Cut a live tensor, or its gradient or moment, into shards of the checkpoint's tensors."""
        for name, region, elements in self.pieces.get(live_name, ()):
            yield Shard(key(name), region, np.asarray(values.ravel()[elements]))

    def names(self, live_name: str) -> set[str]:
        """The checkpoint's tensors of which a live tensor holds a part."""
        return {piece.name for piece in self.pieces.get(live_name, ())}

    def filled(self, live_name: str, values: Array, tensors: Mapping[str, Array]) -> Array:
        """Copy a live tensor's values, with its parts taken from other whole `tensors`."""
        copy = np.array(values, order="C")
        for name, region, elements in self.pieces.get(live_name, ()):
            copy.reshape(-1)[elements] = region.cut(tensors[name])
        return copy


def _boxes(mask: Array) -> Iterator[tuple[Shape, Shape]]:
    """Cover the true elements with boxes, each given as an offset and a shape."""
    if mask.all():
        yield (0,) * mask.ndim, mask.shape
    elif mask.any():
        start = 0
        for _, run in groupby(mask, key=lambda row: row.tobytes()):
            rows = list(run)
            for offset, box in _boxes(rows[0]):
                yield (start, *offset), (len(rows), *box)
            start += len(rows)
