"""How ranks are arranged."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass

from sameloss.common.errors import UsageError, require, require_counts

MAX_RANKS = 1024
# The axes of the grid of ranks, outermost first: ranks next to each other differ in the last.
# The data-parallel ranks make up two of them: `ep` splits the experts, and `edp` repeats them.
AXES = ("edp", "pp", "ep", "cp", "tp")
_SIZE = "[0-9]{1,6}"
_SPELLING = re.compile(rf"({_SIZE})_({_SIZE})_({_SIZE})((?:_(?:ep{_SIZE}|cp{_SIZE}|sp))*)")


@dataclass(frozen=True)
class Layout:
    """How the work is split, spelled `TP_PP_DP` and then any of `_epN`, `_cpN` and `_sp`.

    `schedule` names a pipeline schedule and `sharding` a way to shard over the data-parallel
    ranks. Each backend lists the names that it knows.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    schedule: str = "1f1b"
    sharding: str | None = None
    ep: int = 1  # the experts are split over this many of the data-parallel ranks
    cp: int = 1  # each sequence is split over this many ranks, in attention too
    sp: bool = False  # the TP ranks split each sequence between attention and the MLP
    auto: bool = False  # the framework's auto-parallel API lays the model out

    def __post_init__(self) -> None:
        require_counts(self, "tp", "pp", "dp", "ep", "cp")
        require(
            self.dp % self.ep == 0,
            f"layout {self}: experts are split over DP ranks, so EP must divide DP",
        )
        require(
            self.tp > 1 or not self.sp,
            f"layout {self}: sequences are split over TP ranks, so SP needs a TP of 2 or more",
        )
        require(self.world <= MAX_RANKS, f"layout {self} has over {MAX_RANKS} ranks, the limit")
        require(self.pp > 1 or self.schedule == "1f1b", f"{self.schedule} needs 2 or more stages")
        require(self.dp > 1 or not self.sharding, f"{self.sharding} needs a DP size of 2 or more")

    @classmethod
    def parse(cls, text: str) -> Layout:
        match = _SPELLING.fullmatch(text.strip().lower())
        endings = match[4].split("_")[1:] if match else []
        more = {ending[:2]: int(ending[2:] or 1) for ending in endings}
        sizes = [int(size) for size in match.groups()[:3]] if match else [0]
        if 0 in (*sizes, *more.values()) or len(more) < len(endings):
            raise UsageError(
                f"{text!r} is no layout: write TP_PP_DP, each from 1 up, as in 2_2_1, "
                "and then any of _epN, _cpN and _sp"
            )
        tp, pp, dp = sizes
        return cls(tp, pp, dp, ep=more.get("ep", 1), cp=more.get("cp", 1), sp="sp" in more)

    def __str__(self) -> str:
        more = [f"_{axis}{size}" for axis in ("ep", "cp") if (size := getattr(self, axis)) > 1]
        return f"{self.tp}_{self.pp}_{self.dp}{''.join(more)}{'_sp' if self.sp else ''}"

    @property
    def edp(self) -> int:
        return self.dp // self.ep

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES}

    @property
    def world(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def expert_parts(self) -> int:
        """What the number of experts must be a multiple of. fleet also splits by TP and CP."""
        return self.ep * self.cp * self.tp if self.ep > 1 else 1

    @property
    def sequence_parts(self) -> int:
        """What the length must be a multiple of. To even out causal attention's work, each CP
        rank gets two parts: an early one and a late one."""
        return (2 * self.cp if self.cp > 1 else 1) * (self.tp if self.sp else 1)

    def coordinates(self, rank: int) -> dict[str, int]:
        """The rank's index along each axis, and among the data-parallel replicas (`dp`)."""
        found = {}
        for axis in reversed(AXES):
            rank, found[axis] = divmod(rank, getattr(self, axis))
        return found | {"dp": found["edp"] * self.ep + found["ep"]}

    def rank_at(self, coordinates: dict[str, int]) -> int:
        """The inverse of `coordinates`. An index past the end of its axis wraps round."""
        rank = 0
        for axis, size in self.sizes.items():
            rank = rank * size + coordinates[axis] % size
        return rank

    def fills_every_tp_rank(self, rows: int) -> bool:
        """Whether every TP rank gets some of the `rows` when the shard size is rounded up."""
        return -(-rows // self.tp) * (self.tp - 1) < rows

    def positions_by_cp_rank(self, length: int) -> list[list[int]]:
        """The positions of a sequence that each CP rank has: an early part and a late one."""
        edges = [length * part // (2 * self.cp) for part in range(2 * self.cp + 1)]
        parts = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        return [[*parts[rank], *parts[-1 - rank]] for rank in range(self.cp)]

    def describe(self, rank: int) -> str:
        return f"stage {self.coordinates(rank)['pp']}, rank {rank}"


def split_layers(layers: int, parts: int) -> list[range]:
    """The global layer numbers of each part of a pipeline. Leftovers go to the first parts."""
    size, leftover = divmod(layers, parts)
    edges = [part * size + min(part, leftover) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]
