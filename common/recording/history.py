"""What a phase observed, merged over its ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from sameloss.common.arrays import Array, Tensors
from sameloss.common.recording.state import display_name
from sameloss.common.spec.layout import Layout
from sameloss.common.state.regions import Shard, covers, merge


@dataclass(frozen=True)
class Step:
    """What the ranks recorded of one training step."""

    number: int
    loss: float
    rate: float | None = None  # the learning rate
    gradient_norm: float | None = None
    samples: tuple[int, ...] = ()
    # Hashes of the state after the step. Each key starts with the kind of state.
    fingerprints: dict[str, str] = field(default_factory=dict)
    loads: int = 0  # how many loads came before this step in its phase


class Pass(NamedTuple):
    """A forward pass over a whole batch: that of a step, or of the held-out batch after it."""

    step: int
    held_out: bool = False


@dataclass(frozen=True)
class Snapshot:
    """The shards that each rank held at a `moment`.

    The moments are `saving` and `saved`, `loading` and `loaded`, `gradient`, `stepped` and `end`.
    """

    moment: str
    step: int
    layout: Layout
    shards: dict[str, list[tuple[int, Shard]]]
    tag: str = ""

    @cached_property
    def tensors(self) -> Tensors:
        """The whole tensors. One that the ranks do not cover between them is left out."""
        return {
            key: merge(shard for _, shard in held)
            for key, held in self.shards.items()
            if covers(shard.region for _, shard in held)
        }

    @cached_property
    def disagreements(self) -> dict[str, str]:
        """Describe each tensor whose copies differ: tied weights, or TP or DP replicas."""
        found = {}
        for key, held in self.shards.items():
            whole = self.tensors.get(key)
            if len(held) == 1 or whole is None:
                continue
            ranks = [r for r, s in held if s.region.cut(whole).tobytes() != s.values.tobytes()]
            if ranks:
                region = next(shard.region for rank, shard in held if rank == ranks[0])
                agreeing = (r for r, shard in held if shard.region == region and r not in ranks)
                other = next(agreeing, held[-1][0])
                holders = f"{self.layout.describe(other)} and {self.layout.describe(ranks[0])}"
                found[key] = f"the copies of {display_name(key)} on {holders} differ"
        return found


@dataclass(frozen=True)
class Loading:
    """The outcome of one attempt to load a checkpoint."""

    tag: str | None  # None if the load was refused
    step: int
    damage: tuple[str, ...] = ()  # what the load found wrong while it looked for a checkpoint
    extra: dict[str, str] = field(default_factory=dict)


@dataclass
class History:
    """Everything that the ranks of one phase recorded. The judge reads this."""

    steps: list[Step] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)
    loads: list[Loading] = field(default_factory=list)
    logits: list[tuple[int, Array]] = field(default_factory=list)
    tokens: list[tuple[int, int, list[list[int]]]] = field(default_factory=list)
    routes: dict[Pass, Tensors] = field(default_factory=dict)  # each token's experts, by block
    facts: dict[str, str] = field(default_factory=dict)  # what really ran, such as the schedule
    workarounds: set[str] = field(default_factory=set)
    left_off: set[str] = field(default_factory=set)  # the workarounds that would have applied
    unproven: set[str] = field(default_factory=set)  # what a stand-in did for the framework
    strays: set[str] = field(default_factory=set)  # a library's parameters that it did not load
    complaints: list[str] = field(default_factory=list)  # problems that the ranks found
    calls: int = 0
    setup_seconds: float = 0.0  # CPU time, over all ranks, before the first action
    work_seconds: float = 0.0  # CPU time from the first action on
    is_archived: bool = False  # it comes from an archive, which has only a save and the steps after
    twin: History | None = None  # a second run of the phase, if its device may be nondeterministic

    def at(self, *moments: str) -> list[Snapshot]:
        return [snapshot for snapshot in self.snapshots if snapshot.moment in moments]
