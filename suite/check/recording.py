"""What was recorded in one run of the command."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from sameloss.common.recording.history import Step
from sameloss.suite.check.probe.hashing import digest
from sameloss.suite.check.probe.log import PROBE, Entry
from sameloss.suite.check.probe.state_keys import INPUT, at_rank
from sameloss.suite.check.probe.trace import Trace

Ranks = Mapping[int, Entry]  # one step, by rank
State = dict[str, str]
WHOLE_FILE = "the bytes"  # the one entry of a file that no reader takes apart


class Saved(NamedTuple):
    """One entry of a file that the trainer saved."""

    kind: str  # as in `lost`, or else "counter", "value", "record" or "file"
    fingerprint: str
    sample: tuple[float, ...] = ()  # of a tensor of floats
    epsilon: float = 0.0  # of its type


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
    files: dict[str, dict[str, Saved]] = field(default_factory=dict)  # those that were read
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
    signalled: int | None = None  # the step after which it got a signal
    logs: frozenset[str] = frozenset()  # the files in `{dir}` that only grow
    events: tuple[FileEvent, ...] = ()  # of the save that was followed change by change
    killed_at: FileEvent | None = None
    traces: tuple[Trace, ...] = ()  # its first steps, layer by layer
    rates: Mapping[int, list[float]] = field(default_factory=dict)  # of each traced update, from 0
    output: str = ""  # the last lines that it printed

    @cached_property
    def numbers(self) -> list[int]:
        return list(self.entries)

    @property
    def first(self) -> Ranks:
        return next(iter(self.entries.values()), {})

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self.first)

    @property
    def types(self) -> set[str]:
        """Those of the loss, the trained parameters and any autocast."""
        return {name for entry in self.first.values() for name in entry.types}

    @property
    def epochs(self) -> list[int]:
        """The steps for which a data loader started again."""
        return [n for n in self.numbers[1:] if any(e.new_epoch for e in self.entries[n].values())]

    @property
    def has_new_threads(self) -> bool:
        """Whether it may save in the background."""
        return any(e.new_threads for ranks in self.entries.values() for e in ranks.values())

    def drawn(self, since: float = -math.inf) -> set[str]:
        """The generators that the training draws from, from that step on."""
        return {
            at_rank(name, rank)
            for number, ranks in self.entries.items()
            for rank, entry in ranks.items()
            for name in entry.drawn
            if number >= since
        }

    @cached_property
    def steps(self) -> list[Step]:
        return [merged(number, ranks) for number, ranks in self.entries.items()]

    def step(self, number: int) -> Step:
        return self.steps[self.numbers.index(number)]

    def start(self, number: int) -> State:
        """The state that a step began with, as far as it was recorded."""
        return start_of(self.entries.get(number, {}))

    def samples(self, number: int, name: str) -> list[float]:
        return [x for entry in self.entries[number].values() for x in entry.samples.get(name, ())]

    def micro_batches(self, number: int) -> list[int]:
        return [len(entry.micro_batches) for entry in self.entries.get(number, {}).values()]

    def aligned(self, number: int, other: Recording) -> Recording:
        """Keep only as much of that step's end as the other run has. One of the two may have
        resumed in the middle of it, or begun it with a pass that is no training."""
        if number not in self.entries or other.entries.get(number, {}).keys() != {*self.ranks}:
            return self
        ranks = dict(self.entries[number])
        for rank, theirs in other.entries[number].items():
            if 0 < (count := len(theirs.micro_batches)) < len(ranks[rank].micro_batches):
                ranks[rank] = replace(
                    ranks[rank],
                    micro_batches=ranks[rank].micro_batches[-count:],
                    losses=ranks[rank].losses[-len(theirs.losses) :],
                )
        return replace(self, entries={**self.entries, number: ranks})

    def up_to(self, last: int) -> Recording:
        if self.numbers[-1] <= last:
            return self
        entries = {number: ranks for number, ranks in self.entries.items() if number <= last}
        return replace(self, entries=entries, halted=True)

    def without(self, is_left_out: Callable[[str], bool]) -> Recording:
        """Leave out the state and the saved entries with these names."""

        def cut(state: State) -> State:
            return {name: value for name, value in state.items() if not is_left_out(name)}

        entries = {
            number: {
                rank: replace(
                    entry,
                    fingerprints=cut(entry.fingerprints),
                    before=cut(entry.before),
                    micro_batches=[cut(each) for each in entry.micro_batches],
                )
                for rank, entry in ranks.items()
            }
            for number, ranks in self.entries.items()
        }
        saves = []
        for save in self.saves:
            files = {
                path: {n: each for n, each in saved.items() if not is_left_out(f"{path}: {n}")}
                for path, saved in save.files.items()
            }
            with_tensors = tuple(path for path in save.with_tensors if not is_left_out(path))
            saves.append(replace(save, files=files, with_tensors=with_tensors))
        first_files = frozenset(path for path in self.first_files if not is_left_out(path))
        return replace(self, entries=entries, saves=tuple(saves), first_files=first_files)


def checkpoints(saves: Sequence[Save]) -> list[int]:
    """The steps of the saves that are checkpoints, and not a note of progress or an export."""
    likely = [save for save in saves if save.with_tensors] or saves
    largest = max((save.size for save in likely), default=0)
    return [save.step for save in likely if 2 * save.size >= largest]


def sort_of(path: str) -> str:
    """What a file's name has in common with that of the same file in other checkpoints."""
    return re.sub(r"\d+", "", path)


def merged(number: int, ranks: Ranks) -> Step:
    """A step's loss is the mean over the ranks that have one."""
    losses = [sum(entry.losses) for entry in ranks.values() if entry.losses]
    # Averaging equal values could round them, in a way that depends on the number of ranks.
    loss = losses[0] if len(set(losses)) == 1 else sum(losses) / len(losses)
    rate = max((entry.rate for entry in ranks.values() if entry.rate is not None), default=None)
    state: State = {}
    for rank, entry in ranks.items():
        state |= {at_rank(name, rank): value for name, value in entry.fingerprints.items()}
        if inputs := [each[INPUT] for each in entry.micro_batches if INPUT in each]:
            state[at_rank(INPUT, rank)] = digest(" ".join(inputs).encode())
    return Step(number, loss, rate, fingerprints=state)


def start_of(ranks: Ranks) -> State:
    return {
        at_rank(name, rank): value
        for rank, entry in ranks.items()
        for name, value in (entry.before | next(iter(entry.micro_batches), {})).items()
    }
