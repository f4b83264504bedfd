"""How ranks are arranged."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from sameloss.common.errors import UsageError, require, require_counts

MAX_RANKS = 1024
# The axes of the grid of ranks, outermost first: ranks next to each other differ in the last.
AXES = ("dp", "pp", "tp")


@dataclass(frozen=True)
class Layout:
    """Tensor, pipeline and data-parallel sizes, spelled `TP_PP_DP`.

    `schedule` names a pipeline schedule and `sharding` a way to shard over the data-parallel
    ranks. Each backend lists the names that it knows.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    schedule: str = "1f1b"
    sharding: str | None = None

    def __post_init__(self) -> None:
        require_counts(self, *reversed(AXES))
        require(self.world <= MAX_RANKS, f"layout {self} has over {MAX_RANKS} ranks, the limit")
        require(self.pp > 1 or self.schedule == "1f1b", f"{self.schedule} needs 2 or more stages")
        require(self.dp > 1 or not self.sharding, f"{self.sharding} needs a DP size of 2 or more")

    @classmethod
    def parse(cls, text: str) -> Layout:
        match = re.fullmatch(r"([0-9]{1,6})_([0-9]{1,6})_([0-9]{1,6})", text.strip())
        if not match or 0 in (sizes := [int(size) for size in match.groups()]):
            raise UsageError(f"{text!r} is no layout: write TP_PP_DP, each from 1 up, as in 2_2_1")
        return cls(sizes[0], sizes[1], sizes[2])

    def __str__(self) -> str:
        return f"{self.tp}_{self.pp}_{self.dp}"

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def world(self) -> int:
        return math.prod(self.sizes.values())

    def coordinates(self, rank: int) -> dict[str, int]:
        """The rank's index along each axis."""
        found = {}
        for axis in reversed(AXES):
            rank, found[axis] = divmod(rank, getattr(self, axis))
        return found

    def rank_at(self, coordinates: dict[str, int]) -> int:
        """The inverse of `coordinates`. An index past the end of its axis wraps round."""
        rank = 0
        for axis, size in self.sizes.items():
            rank = rank * size + coordinates[axis] % size
        return rank

    def fills_every_tp_rank(self, rows: int) -> bool:
        """Whether every TP rank gets some of the `rows` when the shard size is rounded up."""
        return -(-rows // self.tp) * (self.tp - 1) < rows

    def describe(self, rank: int) -> str:
        return f"stage {self.coordinates(rank)['pp']}, rank {rank}"


def split_layers(layers: int, parts: int) -> list[range]:
    """The global layer numbers of each part of a pipeline. Leftovers go to the first parts."""
    size, leftover = divmod(layers, parts)
    edges = [part * size + min(part, leftover) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]
