"""What was recorded in one run of the command."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from sameloss.common.state.fingerprints import digest
from sameloss.common.state.keys import Key, Kind
from sameloss.suite.check.probe.log import INPUT, PROBE, Entry, State
from sameloss.suite.check.probe.trace import Trace

Ranks = Mapping[int, Entry]  # one step, by rank
ALL_RANKS = -1  # the rank of what is pooled over them


class Step(NamedTuple):
    """One step of all ranks."""

    number: int
    loss: float  # the mean over the ranks that have one
    start: State  # as far as it was recorded
    end: State
    is_whole: bool = True  # whether `end` has the tensors

    @staticmethod
    def of(number: int, ranks: Ranks, following: Ranks | None = None) -> Step:
        """Put a step together. The `following` one has the tensors that its update has changed."""
        losses = [sum(entry.losses) for entry in ranks.values() if entry.losses]
        # Averaging equal values could round them, in a way that depends on the number of ranks.
        loss = losses[0] if len(set(losses)) == 1 else sum(losses) / len(losses)
        start, end, is_whole = State(), State(), True
        for rank, entry in ranks.items():
            start |= at_rank(entry.before | next(iter(entry.micro_batches), {}), rank)
            later = following[rank].before if following and entry.before else {}
            is_whole &= entry.is_detailed and bool(later) == bool(entry.before)
            end |= at_rank({k: v for k, v in later.items() if k.is_updated} | entry.after, rank)
            if inputs := [each[INPUT] for each in entry.micro_batches if INPUT in each]:
                end |= at_rank({INPUT: digest(" ".join(inputs).encode())}, rank)
        return Step(number, loss, start, end, is_whole)

    def only(self, keeps: Callable[[Key], bool]) -> Step:
        """Keep only some of the state at its end."""
        return self._replace(end={key: value for key, value in self.end.items() if keeps(key)})


class Form(Enum):
    """What an entry of a saved file is."""

    TENSOR = "tensor"
    COUNTER = "counter"
    VALUE = "value"
    RECORD = "record"  # a log or a time, which no training reads
    BYTES = "bytes"  # all of a file that no reader takes apart


class Saved(NamedTuple):
    """One entry of a file that the trainer saved."""

    form: Form
    fingerprint: str
    kind: Kind = Kind.EXTRA
    sample: tuple[float, ...] = ()  # of floats
    epsilon: float = 0.0  # of their type
    shape: tuple[int, ...] = ()


Entries = dict[str, Saved]  # of one file, by name


class FileEvent(NamedTuple):
    """One change in `{dir}` during a save."""

    what: str
    number: int  # among those of its sort, from 1
    path: str

    def __str__(self) -> str:
        return f"just after {self.path} was {self.what}"


@dataclass(frozen=True)
class Save:
    """What the trainer wrote to `{dir}` after one step, apart from its logs."""

    step: int
    paths: tuple[str, ...]
    files: dict[str, Entries] = field(default_factory=dict)  # those that were read
    size: int = 0
    with_tensors: tuple[str, ...] = ()  # the paths that hold tensors, or may


@dataclass(frozen=True)
class Recording:
    label: str
    entries: Mapping[int, Ranks]  # by step
    halted: bool = True  # whether it was killed, and did not end by itself
    world: int = 1
    channel: str = PROBE
    saves: tuple[Save, ...] = ()
    first_files: frozenset[str] = frozenset()  # of tensors, written before the first step
    kept: frozenset[str] = frozenset()  # the files of tensors in `{dir}` at the end
    stop: int | None = None  # the step after which `{dir}` was copied
    strays: tuple[str, ...] = ()  # the tensors that it saved elsewhere, if that ended the run
    signalled: int | None = None  # the step after which it got a signal
    logs: frozenset[str] = frozenset()  # the files in `{dir}` that only grow
    events: tuple[FileEvent, ...] = ()  # of the save that was followed change by change
    killed_at: FileEvent | None = None
    traces: tuple[Trace, ...] = ()  # its first steps, layer by layer
    evaluation: Trace | None = None  # its first one
    rates: Mapping[int, list[float]] = field(default_factory=dict)  # of each traced update, from 0
    output: str = ""  # the last lines that it printed

    @cached_property
    def numbers(self) -> list[int]:
        return list(self.entries)

    @cached_property
    def by_number(self) -> dict[int, Step]:
        following = [*self.entries.values(), None][1:]
        steps = zip(self.entries.items(), following, strict=False)
        return {number: Step.of(number, ranks, later) for (number, ranks), later in steps}

    @cached_property
    def steps(self) -> list[Step]:
        return list(self.by_number.values())

    @property
    def first(self) -> Ranks:
        return next(iter(self.entries.values()), {})

    @property
    def ranks(self) -> list[int]:
        return list(self.first)

    @property
    def epochs(self) -> list[int]:
        """The steps for which a data loader started again."""
        return [n for n in self.numbers[1:] if any(e.new_epoch for e in self.entries[n].values())]

    @property
    def has_tensors(self) -> bool:
        return any(key.is_tensor for key in self.steps[0].start | self.steps[0].end)

    def drawn(self, numbers: Sequence[int]) -> set[Key]:
        """The generators that the training draws from in these steps."""
        entries = (each for number in numbers for each in self.entries[number].items())
        return {key._replace(rank=rank) for rank, entry in entries for key in entry.drawn}

    def up_to(self, last: int) -> Recording:
        """Cut it short, as a kill after that step would have."""
        if self.numbers[-1] < last:
            return self
        entries = {number: ranks for number, ranks in self.entries.items() if number <= last}
        saves = tuple(save for save in self.saves if save.step < last)
        return replace(self, entries=entries, saves=saves, halted=True)


def at_rank(state: State, rank: int) -> State:
    return {key._replace(rank=rank): value for key, value in state.items()} if rank else state


def checkpoints(saves: Sequence[Save]) -> list[int]:
    """Pick the steps of the saves that are checkpoints, and not a note of progress or an export."""
    likely = [save for save in saves if save.with_tensors] or saves
    largest = max((save.size for save in likely), default=0)
    return [save.step for save in likely if 2 * save.size >= largest]


def sort_of(path: str) -> str:
    """Return what a file's name has in common with that of the same file in other checkpoints."""
    return re.sub(r"\d+", "*", path)
