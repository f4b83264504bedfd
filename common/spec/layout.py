"""How ranks are arranged."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from sameloss.common.errors import UsageError, require, require_counts

MAX_RANKS = 1024


class Position(NamedTuple):
    """A rank's place in its layout."""

    shard: int
    stage: int
    replica: int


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
        require_counts(self, "tp", "pp", "dp")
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
    def world(self) -> int:
        return self.tp * self.pp * self.dp

    def position(self, rank: int) -> Position:
        return Position(rank % self.tp, rank // self.tp % self.pp, rank // (self.tp * self.pp))

    def shares_out(self, rows: int) -> bool:
        """Whether the last tensor-parallel rank gets any rows, once shards are rounded up."""
        return -(-rows // self.tp) * (self.tp - 1) < rows

    def describe(self, rank: int) -> str:
        return f"stage {self.position(rank).stage}, rank {rank}"


def split_layers(layers: int, parts: int) -> list[range]:
    """The global layer numbers of each part of a pipeline. Leftovers go to the first parts."""
    size, leftover = divmod(layers, parts)
    edges = [part * size + min(part, leftover) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]
