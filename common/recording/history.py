"""What a phase observed, merged over its ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from sameloss.common.arrays import Array, Tensors
from sameloss.common.recording.shards import Shard, covers, merge
from sameloss.common.recording.state import spoken
from sameloss.common.spec.layout import Layout


@dataclass(frozen=True)
class Step:
    """One training step.

    `marks` holds fingerprints of the state after it, under keys that start with their kind.
    `loads` counts the loads that came before it in its phase.
    """

    number: int
    loss: float
    rate: float | None = None
    gradient_norm: float | None = None
    samples: tuple[int, ...] = ()
    fingerprints: dict[str, str] = field(default_factory=dict)
    loads: int = 0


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
        """Copies of one tensor that differ: tied weights, or tensor or data-parallel replicas."""
        found = {}
        for key, held in self.shards.items():
            whole = self.tensors.get(key)
            if len(held) == 1 or whole is None:
                continue
            ranks = [r for r, s in held if s.region.cut(whole).tobytes() != s.values.tobytes()]
            if ranks:
                region = next(shard.region for rank, shard in held if rank == ranks[0])
                twins = (r for r, shard in held if shard.region == region and r not in ranks)
                other = next(twins, held[-1][0])
                places = f"{self.layout.describe(other)} and {self.layout.describe(ranks[0])}"
                found[key] = f"the copies of {spoken(key)} on {places} differ"
        return found


@dataclass(frozen=True)
class Loading:
    """A load. `tag` is None if it was refused; `damage` is what it found wrong on the way."""

    tag: str | None
    step: int
    damage: tuple[str, ...] = ()
    extra: dict[str, str] = field(default_factory=dict)


@dataclass
class History:
    """`facts` says what really ran; `complaints` are things that ranks found wrong themselves."""

    steps: list[Step] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)
    loads: list[Loading] = field(default_factory=list)
    logits: list[tuple[int, Array]] = field(default_factory=list)
    tokens: list[tuple[int, int, list[list[int]]]] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    workarounds: set[str] = field(default_factory=set)
    left_off: set[str] = field(default_factory=set)  # the workarounds that would have applied
    unproven: set[str] = field(default_factory=set)
    complaints: list[str] = field(default_factory=list)
    calls: int = 0
    setup_seconds: float = 0.0  # CPU time, over all ranks, before the first action
    work_seconds: float = 0.0  # and from then on
    twin: History | None = None  # the same phase run again, where a device may not repeat itself

    def at(self, *moments: str) -> list[Snapshot]:
        return [snapshot for snapshot in self.snapshots if snapshot.moment in moments]
