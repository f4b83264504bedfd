"""Finds each parameter in the flat partitions of DeepSpeed's ZeRO.

Stages 1 and 2 flatten a group of parameters, and give each rank one run of that. Stage 3 gives
each rank one run of every parameter, and the rank flattens its runs.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredTensor


class Run(NamedTuple):
    """Some of a parameter's values, in one rank's partition."""

    rank: int
    start: int
    length: int


class Placed(NamedTuple):
    shape: Shape
    runs: list[Run]  # in the parameter's order

    def cut_from(self, partitions: Sequence[StoredTensor]) -> StoredTensor:
        runs = ((partitions[rank], start, length) for rank, start, length in self.runs)
        return slicing.from_runs(partitions[0].dtype, self.shape, runs)


def by_group(
    shapes: dict[str, Shape], lengths: Sequence[int], paddings: Sequence[int]
) -> dict[str, Placed] | None:
    """Place a group of stage 1 or 2, if it fits. Each parameter is followed by its padding."""
    edges, placed, start = [0, *accumulate(lengths)], {}, 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        stop = start + math.prod(shape)
        if padding < 0 or stop > edges[-1]:
            return None
        placed[name] = Placed(shape, list(_runs(edges, start, stop)))
        start = stop + padding
    # The group may be padded to an even length on every rank.
    return placed if edges[-1] - start < 2 * len(lengths) else None


def _runs(edges: list[int], start: int, stop: int) -> Iterator[Run]:
    while start < stop:
        rank = bisect_right(edges, start) - 1
        length = min(stop, edges[rank + 1]) - start
        yield Run(rank, start - edges[rank], length)
        start += length


def by_parameter(shapes: dict[str, Shape], lengths: Sequence[int]) -> dict[str, Placed] | None:
    """Place a sub-group of stage 3, if it fits. Each parameter is padded to equal runs."""
    placed, start = {}, 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        share = -(-size // len(lengths))
        firsts = enumerate(range(0, size, share or 1))
        placed[name] = Placed(shape, [Run(n, start, min(share, size - at)) for n, at in firsts])
        start += share
    return placed if set(lengths) == {start} else None
