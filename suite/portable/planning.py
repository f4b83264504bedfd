"""Decides which rank writes each part of each stored tensor, and which replicas are compared."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats.views import numpy_type
from sameloss.common.recording.state import display_name
from sameloss.common.state.regions import Region, covers
from sameloss.suite.portable.ranks import named

Box = tuple[Shape, Shape]  # its offset and its shape
Holder = tuple[int, int]  # a rank, and the number of one of the boxes that it offers


class Offer(NamedTuple):
    """What one rank has of a stored tensor."""

    dtype: str
    shape: Shape
    boxes: list[Box]


class Task(NamedTuple):
    key: str
    source: int  # the number of the offered box that has these values
    box: Box


@dataclass
class Tasks:
    """One rank's."""

    compared: list[Task] = field(default_factory=list)
    written: list[Task] = field(default_factory=list)
    size: int = 0  # of what it writes, in bytes


class Plan:
    def __init__(self, offers: Sequence[Mapping[str, Offer]], uneven: Collection[str] = ()) -> None:
        """The replicas of the `uneven` keys may differ, and the lowest rank's is written."""
        self.tasks, self.problems = [Tasks() for _ in offers], list[str]()
        self.outline: dict[str, tuple[str, Shape]] = {}
        held: dict[str, dict[Box, list[Holder]]] = {}
        for rank, own in enumerate(offers):
            for key, (dtype, shape, boxes) in own.items():
                if self.outline.setdefault(key, (dtype, shape)) != (dtype, shape):
                    self.problems.append(mismatch(key))
                    continue
                holders = held.setdefault(key, defaultdict(list))
                for number, box in enumerate(boxes):
                    holders[box].append((rank, number))
        for key, holders in held.items():
            self._add(key, holders, key in uneven)

    def differences(self, digests: Sequence[Sequence[bytes]]) -> Iterator[str]:
        """Each rank gives a digest for each box that it was to compare."""
        first: dict[tuple[str, Box], tuple[int, bytes]] = {}
        differing: dict[str, set[int]] = defaultdict(set)
        for rank, (tasks, own) in enumerate(zip(self.tasks, digests, strict=True)):
            for (key, _, box), digest in zip(tasks.compared, own, strict=True):
                other, expected = first.setdefault((key, box), (rank, digest))
                if digest != expected:
                    differing[key] |= {other, rank}
        for key, ranks in differing.items():
            yield f"the replicas of {display_name(key)} differ, on {named(sorted(ranks))}"

    def _add(self, key: str, holders: Mapping[Box, list[Holder]], is_uneven: bool) -> None:
        dtype, shape = self.outline[key]
        if math.prod(shape) and not _fills(shape, holders):
            holders = dict(_cells(holders))
            if not _fills(shape, holders):
                self.problems.append(f"the ranks have only a part of {display_name(key)}")
        for box, own in holders.items():
            for rank, source in own if own[1:] and not is_uneven else ():
                self.tasks[rank].compared.append(Task(key, source, box))
            rank, source = min(own) if is_uneven else min(own, key=lambda h: self.tasks[h[0]].size)
            self.tasks[rank].written.append(Task(key, source, box))
            self.tasks[rank].size += math.prod(box[1]) * numpy_type(dtype).itemsize


def mismatch(key: str) -> str:
    return f"the copies of {display_name(key)} differ in type or shape"


def _fills(shape: Shape, boxes: Collection[Box]) -> bool:
    return covers(Region(shape, *box) for box in boxes)


def _cells(holders: Mapping[Box, list[Holder]]) -> Iterator[tuple[Box, list[Holder]]]:
    """Cut boxes that overlap into ones that do not. Two stages may shard a tied weight unalike."""
    if ((), ()) in holders:
        yield ((), ()), holders[(), ()]
        return
    edges = sorted({edge for offset, box in holders for edge in (offset[0], offset[0] + box[0])})
    slabs: dict[int, dict[Box, list[Holder]]] = defaultdict(lambda: defaultdict(list))
    for (offset, box), own in holders.items():
        for at in range(bisect_left(edges, offset[0]), bisect_left(edges, offset[0] + box[0])):
            slabs[at][offset[1:], box[1:]] += own
    for at, inside in sorted(slabs.items()):
        for (offset, box), own in _cells(inside):
            yield ((edges[at], *offset), (edges[at + 1] - edges[at], *box)), own
