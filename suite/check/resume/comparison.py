"""One resumed run beside the uninterrupted one: what differs at the resume, and in each step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import (
    Pair,
    changing,
    differing,
    is_training,
    may_be_rebuilt,
    paired,
    pooled,
)
from sameloss.suite.check.probe.log import State
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.repeatability import Bound
from sameloss.suite.check.request import Request

UPDATED = (Kind.PARAMETERS, Kind.OPTIMIZER, Kind.SCHEDULER)


class Comparison:
    """Compares the last run of a chain, which must have made a step, with the uninterrupted one.
    The earlier runs of the chain wrote to its folder."""

    def __init__(
        self,
        request: Request,
        reference: Recording,
        twin: Recording,
        chain: Sequence[Recording],
        bound: Bound,
    ) -> None:
        *earlier, run = chain
        self.number, self.earlier, self.twin, self.bound = run.numbers[0], earlier, twin, bound
        self.has_ended = not reference.halted  # the training, by itself
        self.is_restart = bool(chain[0].killed_at)  # a short run: longer ones have shown the rest
        self.other_command = bool(request.resume_with)
        layouts = [{r: entry.layout for r, entry in e.first.items()} for e in (run, reference)]
        lines_up = not self.other_command or layouts[0] == layouts[1]
        self.has_tensors = lines_up and not request.losses_only  # whether they are compared
        # With rounding noise, only the run that saved had the very bits that must come back.
        saver = next((each for each in reversed(earlier) if self.number in each.entries), reference)
        later = [n for n in run.numbers[1:] if n in reference.entries][:1] or [self.number]
        splits = [_micro_batches(each, later[0]) for each in (run, reference)]
        self._same_split = not self.other_command or splits[0] == splits[1]
        self._saver_ended = saver is reference  # before it could begin that step
        if self.has_tensors and self._same_split:
            reference, saver = (_aligned(each, self.number, run) for each in (reference, saver))
            run = _aligned(run, self.number, reference)
        self.run, self.reference, self._saver = run, reference, saver
        self._right = reference.by_number.get(self.number)
        self.changing, self.drawn = changing(reference.steps), reference.drawn(reference.numbers)

    @cached_property
    def pairs(self) -> list[Pair]:
        """Each resumed step with the uninterrupted one, as far as the bound compares them."""
        ours, theirs = (
            [step.only(self.bound.compares) for step in each.steps]
            for each in (self.run, self.reference)
        )
        return paired(ours, theirs) if self.has_tensors else pooled(ours, theirs)

    @cached_property
    def starts(self) -> tuple[State, State]:
        """The state as the first step began, and what it should have been."""
        if not self.has_tensors:
            return {}, {}
        saved = self._saver.by_number.get(self.number)
        actual, expected = self.run.steps[0].start, dict(saved.start if saved else {})
        last = self.earlier[-1].steps[-1]
        if self._saver_ended and (right := self.reference.by_number.get(last.number)):
            keys = differing(last.end, right.end)
            noisy = (key for key in keys if key.is_tensor or key in self.bound.unsteady)
            expected |= {key: last.end[key] for key in noisy if key in last.end}
        unseen = [] if self._same_split else [Kind.DATA]
        # An update that a loss scaler skipped has shown no optimizer.
        ranks = (each.entries.get(self.number, {}).values() for each in (self.run, self._saver))
        unseen += [] if all(entry.before for each in ranks for entry in each) else UPDATED
        a, b = ({k: v for k, v in s.items() if k.kind not in unseen} for s in (actual, expected))
        return a, b

    @cached_property
    def saw_start(self) -> bool:
        return any(key.kind is Kind.PARAMETERS for key in self.starts[0])

    @cached_property
    def lost(self) -> list[Key]:
        """The keys that differ at the resume, apart from unseeded state and from caches."""
        keys = differing(*self.starts)
        return [key for key in keys if not self.is_unseeded(key) and not self._is_rebuilt(key)]

    @cached_property
    def surely_lost(self) -> list[Key]:
        """Those of them that the training uses, however little it shows."""
        return list(filter(self._is_used, self.lost))

    @property
    def same_first_loss(self) -> bool:
        saved = self._saver.by_number.get(self.number)
        return saved is not None and saved.loss == self.run.steps[0].loss

    def is_unseeded(self, key: Key) -> bool:
        """Whether it differs between any two runs. A tensor that training changes is only noisy."""
        return key in self.bound.unsteady and not (key.is_tensor and key in self.changing)

    def is_resized(self, key: Key, number: int) -> bool:
        """Whether a non-persistent buffer has two shapes after that step, as a cache may."""
        if key.role is not Role.UNSAVED_BUFFER:
            return False
        entries = (each.entries[number][key.rank] for each in (self.run, self.reference))
        ours, theirs = (entry.shapes.get(key._replace(rank=0)) for entry in entries)
        return ours != theirs

    def _is_used(self, key: Key) -> bool:
        if key.kind is Kind.RNG:  # then the model itself must draw from it
            is_drawn = self._right and self._right.start.get(key) != self._right.end.get(key)
            return not self.same_first_loss and bool(is_drawn)
        if key.kind is Kind.MODE:
            return not self.same_first_loss and not key.model
        if key.kind is Kind.DATA:  # another command may hold the same batch in another form
            return not self.other_command
        return key.is_tensor or is_training(key)

    def _is_rebuilt(self, key: Key) -> bool:
        if not may_be_rebuilt(key) or not self._right:
            return False
        same_again = self.run.steps[0].end.get(key) == self._right.end.get(key)
        return same_again or self.is_resized(key, self.number)


def _micro_batches(run: Recording, number: int) -> list[int]:
    return [len(entry.micro_batches) for entry in run.entries.get(number, {}).values()]


def _aligned(run: Recording, number: int, other: Recording) -> Recording:
    """Keep only as much of that step's end as the other run has. One of the two may have resumed
    in the middle of it, or begun it with a pass that is no training."""
    if number not in run.entries or other.entries.get(number, {}).keys() != {*run.ranks}:
        return run
    ranks = dict(run.entries[number])
    for rank, theirs in other.entries[number].items():
        if 0 < (count := len(theirs.micro_batches)) < len((ours := ranks[rank]).micro_batches):
            losses = ours.losses[-len(theirs.losses) :]
            ranks[rank] = replace(ours, micro_batches=ours.micro_batches[-count:], losses=losses)
    return replace(run, entries={**run.entries, number: ranks})
