"""The files through which the probe reports its steps. Each process appends to its own."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sameloss.common.errors import require

FORMAT = 1
KEYS = ("step", "loss", "rate", "types", "marks")  # the stored names of an `Entry`'s fields
VARIABLE = "SAMELOSS_PROBE"


@dataclass(frozen=True)
class ProbePlan:
    """Where the probe writes, and the step at which it waits to be killed."""

    folder: Path
    halt: int

    @property
    def open(self) -> Path:
        """A file that exists until this run of the command is over."""
        return self.folder / "open"

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT, "folder": str(self.folder), "halt": self.halt})

    @staticmethod
    def parse(text: str) -> ProbePlan:
        fields = json.loads(text)
        require(fields["format"] == FORMAT, "the probe is of another version than `sameloss check`")
        return ProbePlan(Path(fields["folder"]), fields["halt"])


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
            file.write(json.dumps({"format": FORMAT, **dict(zip(KEYS, entry, strict=True))}) + "\n")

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


def read_entries(path: Path) -> list[Entry]:
    # What follows the last newline is a line that a kill cut short.
    lines = map(json.loads, path.read_text().split("\n")[:-1])
    return [Entry(*(line[key] for key in KEYS)) for line in lines]
