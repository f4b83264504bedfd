"""How a history gets from the probe to the verdict. Each process appends to a file of its own."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sameloss.common.errors import UsageError, require
from sameloss.common.recording.history import History, Step
from sameloss.suite.check.probe.state_keys import at_rank

FORMAT = 1
VARIABLE = "SAMELOSS_PROBE"


@dataclass(frozen=True)
class Plan:
    """Where the probe writes, and the step at which it waits to be killed."""

    folder: Path
    halt: int

    @property
    def open(self) -> Path:
        """A file that exists while the life lasts."""
        return self.folder / "open"

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT, "folder": str(self.folder), "halt": self.halt})

    @staticmethod
    def parse(text: str) -> Plan:
        fields = json.loads(text)
        require(fields["format"] == FORMAT, "the probe is of another version than `sameloss check`")
        return Plan(Path(fields["folder"]), fields["halt"])


class Entry(NamedTuple):
    step: int
    loss: float | None
    rate: float | None
    types: list[str]
    fingerprints: dict[str, str]


class Writer:
    def __init__(self, folder: Path, rank: int, world: int) -> None:
        self._path = folder / f"rank-{rank}-of-{world}-pid-{os.getpid()}.jsonl"

    def write(self, entry: Entry) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"format": FORMAT, **entry._asdict()}) + "\n")

    def halt(self) -> None:
        self._path.with_suffix(".halted").touch()


class Source(NamedTuple):
    """A process that has called the probe."""

    rank: int
    world: int
    halted: bool
    path: Path


def sources(folder: Path) -> list[Source]:
    found = []
    for path in folder.glob("rank-*.jsonl"):
        _, rank, _, world, *_ = path.name.split("-")
        found.append(Source(int(rank), int(world), path.with_suffix(".halted").exists(), path))
    return sorted(found)


@dataclass(frozen=True)
class Recording:
    """One start of the command. It is `halted` if it was killed and did not end by itself."""

    label: str
    history: History
    halted: bool = True
    ranks: tuple[int, ...] = (0,)
    world: int = 1
    types: frozenset[str] = frozenset()

    @property
    def steps(self) -> list[Step]:
        return self.history.steps

    @property
    def numbers(self) -> list[int]:
        return [step.number for step in self.steps]


def read_recording(label: str, folder: Path, halted: bool) -> Recording:
    """A step's loss is the mean over the ranks that have one."""
    found = sources(folder)
    journals = {source.rank: _entries(source.path) for source in found}
    require(len(journals) == len(found), "had several processes call the probe as the same rank")
    numbers = {rank: [entry.step for entry in entries] for rank, entries in journals.items()}
    made = {number for own in numbers.values() for number in own}
    for rank, own in numbers.items():
        if lacking := made.difference(own):
            raise UsageError(f"called the probe at step {min(lacking)}, but not on rank {rank}")
    history = History()
    types: set[str] = set()
    for entries in zip(*journals.values(), strict=True):
        losses = [entry.loss for entry in entries if entry.loss is not None]
        require(losses, f"gave the probe no loss at step {entries[0].step}, on any rank")
        # Equal values must stay as they are, whatever the number of ranks.
        loss = losses[0] if len(set(losses)) == 1 else sum(losses) / len(losses)
        rate = max((entry.rate for entry in entries if entry.rate is not None), default=None)
        fingerprints = {
            at_rank(name, rank): value
            for rank, entry in zip(journals, entries, strict=True)
            for name, value in entry.fingerprints.items()
        }
        history.steps.append(Step(entries[0].step, loss, rate, fingerprints=fingerprints))
        types.update(*(entry.types for entry in entries))
    world = max((source.world for source in found), default=1)
    return Recording(label, history, halted, tuple(journals), world, frozenset(types))


def _entries(path: Path) -> list[Entry]:
    # What follows the last newline is a line that a kill cut short.
    lines = map(json.loads, path.read_text().split("\n")[:-1])
    return [Entry(*(line[name] for name in Entry._fields)) for line in lines]
