"""The files through which a trainer's processes report their steps, and `check` answers.

After each step a process appends an entry to its own file, and waits for the order with the same
number. So between two steps nothing runs, and `check` can read `{dir}` or kill it at a known point.
"""

from __future__ import annotations

import functools
import json
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sameloss.common.errors import require
from sameloss.common.state.keys import Key, Role
from sameloss.common.state.regions import Region

FORMAT = 4
VARIABLE = "SAMELOSS_PROBE"
# What marks the end of a step: the trainer's call of the probe, or else an optimizer's update.
PROBE, HOOKS = CHANNELS = ("probe", "hooks")
FIRST_PAUSE, LONGEST_PAUSE = 0.0005, 0.05

# A tensor or a generator is recorded as a fingerprint, and a counter as its value.
State = dict[Key, str]
BATCH, INPUT, ELEMENTS = (Key(role, role.value) for role in (Role.BATCH, Role.INPUT, Role.ELEMENTS))
RATES, SCALE = Key(Role.LEARNING_RATE, "rate"), Key(Role.LOSS_SCALE, "scale")
# A few values of each tensor, by their places in the flattened whole.
Sampled = dict[Key, dict[int, float]]


class ShardSums(NamedTuple):
    """One rank's shard of a tensor, in sums that add up to those of the whole."""

    region: Region | None  # None if nothing says where it lies
    dtype: str
    size: int
    fingerprint: int
    unordered: int  # of the values alone, whatever their places
    nonzero: int  # how many values that counts


@dataclass(frozen=True)
class ProbePlan:
    """Where the processes of one run write, and what they need to record."""

    folder: Path
    channel: str | None = None  # None until it is known whether the command calls the probe
    two_commands: bool = False
    is_traced: bool = False  # whether the folder has a plan for tracing the layers
    cpu_bridge: bool = False
    places_shards: bool = False  # whether the run may be compared with one in another layout

    @property
    def open(self) -> Path:
        """A file that exists until this run of the command is over."""
        return self.folder / "open"

    def orders(self, channel: str) -> Path:
        return self.folder / f"orders-{channel}.jsonl"

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self), "folder": str(self.folder)})

    @staticmethod
    def parse(text: str) -> ProbePlan:
        fields = json.loads(text)
        require(
            fields.pop("format") == FORMAT, "the probe is of another version than `sameloss check`"
        )
        return ProbePlan(**fields | {"folder": Path(fields["folder"])})


@dataclass
class Entry:
    """One step on one rank. Each piece of state is recorded as the step is about to use it."""

    step: int = 0  # without the probe, it counts from 1 in each process
    losses: list[float] = field(default_factory=list)  # the probe's, or one for each backward pass
    types: list[str] = field(default_factory=list)  # of the loss, the parameters and any autocast
    is_detailed: bool = True  # whether it has the parameters and the optimizers' tensors
    before: State = field(default_factory=dict)  # what only the update changes
    after: State = field(default_factory=dict)  # with only those tensors that `before` lacks
    left: State = field(default_factory=dict)  # the others, if the run may end after this step
    micro_batches: list[State] = field(default_factory=list)  # what each one starts from
    sampled: Sampled = field(default_factory=dict)  # as the update begins; `extra` after it
    shards: dict[Key, list[ShardSums]] = field(default_factory=dict)
    # For each input of the model: a hash of its samples in any order, and how many they are.
    batch: dict[str, tuple[int, int]] = field(default_factory=dict)
    shapes: dict[Key, list[int]] = field(default_factory=dict)  # of the non-persistent buffers
    drawn: list[Key] = field(default_factory=list)  # the generators that the training drew from
    new_epoch: bool = False
    found: list[str] = field(default_factory=list)  # the objects, in words
    frameworks: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)  # versions and settings, if traced
    imports_probe: bool = False
    weight_types: list[str] = field(default_factory=list)
    tunes_kernels: bool = False
    new_threads: bool = False  # one of them may be saving in the background

    def to_json(self) -> dict[str, Any]:
        """JSON has only text for keys, so each table becomes a list of pairs."""
        return vars(self) | {
            **{name: list(getattr(self, name).items()) for name in _TABLES},
            "micro_batches": [list(state.items()) for state in self.micro_batches],
            "sampled": [(key, [*each], [*each.values()]) for key, each in self.sampled.items()],
            "shards": [(key, list(map(_shard_to_json, each))) for key, each in self.shards.items()],
        }

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Entry:
        def table(pairs: list[list[Any]]) -> dict[Key, Any]:
            return {_key(*key): value for key, value in pairs}

        fields |= {name: table(fields[name]) for name in _TABLES}
        fields["micro_batches"] = list(map(table, fields["micro_batches"]))
        fields["sampled"] = {_key(*k): dict(zip(*v, strict=True)) for k, *v in fields["sampled"]}
        fields["shards"] = {_key(*k): list(map(_shard_from_json, v)) for k, v in fields["shards"]}
        fields["batch"] = {name: tuple(sums) for name, sums in fields["batch"].items()}
        fields["drawn"] = [_key(*key) for key in fields["drawn"]]
        return Entry(**fields)

    def forget_tensors(self) -> None:
        """Free the memory of a step at which no run will resume."""
        self.is_detailed, self.before, self.left, self.sampled, self.shards = False, {}, {}, {}, {}
        self.after, *self.micro_batches = (
            {key: value for key, value in state.items() if not key.is_tensor}
            for state in (self.after, *self.micro_batches)
        )


_TABLES = ("before", "after", "left", "shapes")


def _shard_to_json(shard: ShardSums) -> list[Any]:
    region = shard.region
    return [region and (region.whole, region.offset, region.box, region.flat), *shard[1:]]


def _shard_from_json(fields: list[Any]) -> ShardSums:
    edges: list[Any] = [None if each is None else tuple(each) for each in fields[0] or ()]
    return ShardSums(Region(*edges) if edges else None, *fields[1:])


@functools.lru_cache(1 << 17)  # so that all steps share their keys' memory
def _key(role: str, name: str, slot: str, model: str, rank: int) -> Key:
    return Key(Role(role), name, slot, model, rank)


class Order(NamedTuple):
    """What a process does after a step."""

    detailed: bool = True  # whether to record the next step's tensors
    may_end: bool = False  # whether to record them after its update too
    signal: int = 0  # one to send to itself
    quiet: bool = False  # whether to report no more on this channel


class Source(NamedTuple):
    """The file of one process."""

    channel: str
    rank: int
    world: int
    path: Path


class Writer:
    def __init__(self, plan: ProbePlan, channel: str, rank: int, world: int) -> None:
        self._plan, self._orders, self._read = plan, plan.orders(channel), 0
        self._path = plan.folder / f"{channel}-{rank}-of-{world}-pid-{os.getpid()}.jsonl"

    def write(self, entry: Entry) -> None:
        append(self._path, entry.to_json())

    def wait(self) -> Order:
        pause = FIRST_PAUSE
        while self._plan.open.exists():
            with self._orders.open("rb") as file:
                file.seek(self._read)
                line = file.readline()
            if line.endswith(b"\n"):
                self._read += len(line)
                return Order(*json.loads(line))
            time.sleep(pause)
            pause = min(1.1 * pause, LONGEST_PAUSE)
        # Only a rank that the supervisor cannot kill, such as one started by srun, gets here.
        os.kill(os.getpid(), signal.SIGKILL)
        raise AssertionError


class Reader:
    """Follows the files of one run as they grow."""

    def __init__(self, folder: Path) -> None:
        self.entries: dict[Source, list[Entry]] = {}
        self._folder = folder
        self._read: dict[Source, int] = {}

    def update(self) -> None:
        for name in sorted(os.listdir(self._folder)):
            if name.startswith(CHANNELS):
                channel, rank, _, world, *_ = name.split("-")
                self._follow(Source(channel, int(rank), int(world), self._folder / name))

    def of(self, channel: str) -> dict[Source, list[Entry]]:
        return {s: self.entries[s] for s in sorted(self.entries) if s.channel == channel}

    def _follow(self, source: Source) -> None:
        with source.path.open("rb") as file:
            file.seek(self._read.get(source, 0))
            # What follows the last newline is a line that is not whole yet.
            for line in file.read().split(b"\n")[:-1]:
                self.entries.setdefault(source, []).append(Entry.from_json(json.loads(line)))
                self._read[source] = self._read.get(source, 0) + len(line) + 1


def append(path: Path, content: object) -> None:
    with path.open("a") as file:
        file.write(json.dumps(content) + "\n")
