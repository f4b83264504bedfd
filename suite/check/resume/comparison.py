"""One resumed run beside the run that saved: what differs at the resume, and in each step."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import cache, cached_property
from itertools import islice

from sameloss.common.state.dtypes import EPSILONS
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import (
    Pair,
    changing,
    differing,
    is_training,
    may_be_rebuilt,
    paired,
    pool,
    pooled,
    relative_gap,
)
from sameloss.suite.check.probe.log import BATCH, State
from sameloss.suite.check.recording import ALL_RANKS, Recording, at_rank
from sameloss.suite.check.repeatability import Bound, coarsest_type, rounding_of
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume import batches, samples, scaling, wholes
from sameloss.suite.check.resume.link import Link
from sameloss.suite.check.resume.noise import Noise

UPDATED = (Kind.PARAMETERS, Kind.OPTIMIZER, Kind.SCHEDULER)
GLOBAL_BATCH = BATCH._replace(rank=ALL_RANKS)


class Comparison:
    """Compares a resumed run, which must have made a step, with its reference."""

    def __init__(self, request: Request, link: Link, noise: Noise, bound: Bound) -> None:
        run, reference, saver = link.run, link.reference, link.saver
        self.number, self.noise, self.bound = run.numbers[0], noise, bound
        self.earlier, self.twin, self.other_command = link.earlier, link.twin, link.other_command
        self.has_ended = not reference.halted  # the training, by itself
        self.is_restart = bool(link.earlier[0].killed_at)  # longer runs have shown the rest
        # The run that saved may have been stopped before it could begin that step.
        self._saver_ended = self.number not in saver.entries
        saver = reference if self._saver_ended else saver
        saved = saver.entries.get(self.number, saver.first)
        self._losses_only = request.losses_only
        is_alike = not self.other_command or wholes.line_up(run.first, saved)
        self.lines_up = is_alike and not request.losses_only  # so ranks are compared one by one
        self.scale = Fraction(1)
        if self.other_command:
            rtol = max(rounding_of([reference, run]), request.rtol or 0.0)
            self.scale = scaling.factor(run, reference, rtol)
            run = scaling.scaled(run, self.scale)
        if is_alike and self.scale == 1 and _same_split(link):
            reference, saver = (_aligned(each, self.number, run) for each in (reference, saver))
            run = _aligned(run, self.number, reference)
        self.run, self.reference, self._saver = run, reference, saver
        self._right = reference.by_number.get(self.number)
        self.distances, self.draws = cache(self._distances), cache(self._draws)
        self.changing, self.drawn = changing(reference.steps), reference.drawn(reference.numbers)

    @cached_property
    def matching(self) -> wholes.Matching | None:
        """What became of the whole tensors, if the ranks do not line up and a hook saw them."""
        if self.lines_up or self._losses_only or not self._saw_updates or self._is_another_start:
            return None
        following = next(islice(self.run.entries.values(), 1, None), None)
        return wholes.match(self.run.first, self._saver.entries[self.number], following)

    @cached_property
    def pairs(self) -> list[Pair]:
        """Each resumed step with the reference's, as far as the bound compares them."""
        ours, theirs = (
            [step.only(self.bound.compares) for step in each.steps]
            for each in (self.run, self.reference)
        )
        pairs = paired(ours, theirs) if self.lines_up else pooled(ours, theirs)
        if not self.other_command:
            return pairs
        ends = (self._with_batch((a.end, b.end), a.number) for a, b in pairs)
        return [
            (a._replace(end=actual), b._replace(end=expected))
            for (a, b), (actual, expected) in zip(pairs, ends, strict=True)
        ]

    @property
    def last_comparable(self) -> float:
        """The last step whose results say anything. Losses that do not compare leave all others."""
        has_other_losses = self.bound.ending and self.bound.ending.name == "other_losses"
        return math.inf if has_other_losses else self.bound.last

    @property
    def final(self) -> Pair:
        """The last pair of steps that has the tensors, if any has."""
        return next((pair for pair in reversed(self.pairs) if pair[0].is_whole), self.pairs[-1])

    @cached_property
    def starts(self) -> tuple[State, State]:
        """The state as the first step began, and what it should have been."""
        saved = self._saver.by_number.get(self.number)
        if not saved or not (self.lines_up or self.matching):
            return {}, {}
        actual, expected = self.run.steps[0].start, saved.start
        if self.matching:
            actual, expected = self._whole_starts(self.matching, pool(actual), pool(expected))
        elif self._saver_ended:
            expected = {k: v for k, v in self._left_by_the_saver(expected).items() if v}
            actual = {key: actual[key] for key in actual.keys() - self.unknown}
        # An update that a loss scaler skipped has shown no optimizer.
        unseen = () if self._saw_updates else UPDATED
        a, b = ({k: v for k, v in s.items() if k.kind not in unseen} for s in (actual, expected))
        return self._with_batch((a, b), self.number) if self.other_command else (a, b)

    @cached_property
    def unknown(self) -> list[Key]:
        """What the run that saved would have started that step with, but never showed."""
        if not self._saver_ended or not self._right or not self.lines_up:
            return []
        return [k for k, v in self._left_by_the_saver(self._right.start).items() if not v]

    @cached_property
    def saw_start(self) -> bool:
        return any(key.kind is Kind.PARAMETERS for key in self.starts[0])

    @cached_property
    def lost(self) -> list[Key]:
        """The keys that differ at the resume, apart from those that the first step sets anew."""
        return [key for key in differing(*self.starts) if not self._is_set_anew(key)]

    @cached_property
    def surely_lost(self) -> list[Key]:
        """Those of them that the training uses, however little it shows."""
        return list(filter(self._is_used, self.lost))

    @property
    def same_first_loss(self) -> bool:
        saved = self._saver.by_number.get(self.number)
        if saved is None or self._is_another_start:
            return False
        return relative_gap(self.run.steps[0], saved) <= self.bound.rtol

    def _draws(self, number: int) -> set[Key]:
        """Collect the generators that the model draws from in this step of the reference."""
        step = self.reference.by_number.get(number)
        changed = differing(step.start, step.end) if step else []
        return {key for key in changed if key.kind is Kind.RNG}

    def _distances(self, number: int) -> samples.Distances:
        """Measure how far the resumed run's gradients and weights are from the reference's."""
        placed = None if self.lines_up else set(self.matching.same if self.matching else ())
        return samples.distances((self.run, self.reference), number, placed)

    def computes_otherwise(self, number: int) -> bool:
        """Whether a step's gradients, or else its losses, are further apart than any rounding."""
        runs = self.run, self.reference
        if number > self.last_comparable or number not in self.reference.entries:
            return False
        if (gap := self.distances(number).gradients) is not None:
            return gap > math.sqrt(EPSILONS[coarsest_type(runs)])
        return relative_gap(*(each.by_number[number] for each in runs)) > rounding_of(runs)

    def is_resized(self, key: Key, number: int) -> bool:
        """Whether a non-persistent buffer has two shapes after that step, as a cache may."""
        if key.role is not Role.UNSAVED_BUFFER:
            return False
        rank = max(key.rank, 0)
        entries = (each.entries[number][rank] for each in (self.run, self.reference))
        ours, theirs = (entry.shapes.get(key._replace(rank=0)) for entry in entries)
        return ours != theirs

    def other_samples(self, number: int) -> bool | None:
        """Whether the global batch has other samples. None if either run shows no batch."""
        ours, theirs = (
            batches.marks(e.entries.get(number, {})) for e in (self.run, self.reference)
        )
        return (ours - self._constant_inputs).isdisjoint(theirs) if ours and theirs else None

    @cached_property
    def _constant_inputs(self) -> set[str]:
        return batches.constants(self.reference)

    @cached_property
    def _saw_updates(self) -> bool:
        ranks = [each.entries.get(self.number, {}) for each in (self.run, self._saver)]
        return all(ranks) and all(entry.before for each in ranks for entry in each.values())

    @property
    def _is_another_start(self) -> bool:
        return self._saver_ended and self.noise.is_apart

    def _with_batch(self, states: tuple[State, State], number: int) -> tuple[State, State]:
        """Put the global batch in place of each rank's. Another command may pad or split the same
        samples in another way, so they differ only if the step does too."""
        a, b = ({k: v for k, v in s.items() if k.kind is not Kind.DATA} for s in states)
        if (is_other := self.other_samples(number)) is None:
            return a, b
        mark = "other" if is_other and self.computes_otherwise(number) else "same"
        return a | {GLOBAL_BATCH: mark}, b | {GLOBAL_BATCH: "same"}

    def _whole_starts(
        self, found: wholes.Matching, actual: State, expected: State
    ) -> tuple[State, State]:
        shared = actual.keys() & expected.keys()
        actual, expected = ({k: s[k] for k in s if k in shared} for s in (actual, expected))
        # A weight may lie in another order in each layout. Then its slots do too, and the step is
        # the same.
        weights = {key for key in found.reordered if key.role is not Role.SLOT}
        weights = set() if self.computes_otherwise(self.number) else weights
        moved = [
            key
            for key in found.reordered
            if key._replace(role=Role.PARAMETER, slot="") not in weights and key not in weights
        ]
        keys = (*found.lost, *found.same, *found.unordered, *found.reordered)
        expected |= dict.fromkeys(keys, "saved")
        actual |= dict.fromkeys(keys, "saved") | dict.fromkeys((*found.lost, *moved), "other")
        missing = set(found.missing)
        return {key: mark for key, mark in actual.items() if key not in missing}, expected

    def _left_by_the_saver(self, start: State) -> State:
        """Work out the start that the run that saved never came to, from the reference's.

        What is the same in both runs after the last step is the same at the next. What the
        reference does not change in between is as the saver left it. The rest is ""."""
        saver = self.earlier[-1]
        number = saver.numbers[-1]
        if number not in self.reference.entries:
            return start
        ours, theirs = (_left(each, number) for each in (saver, self.reference))
        unsteady = set(differing(ours, theirs)) | self.noise.unsteady
        left = {key: ours[key] for key in ours if theirs.get(key) == start.get(key)}
        return start | {key: left.get(key, "") for key in unsteady & start.keys()}

    def _is_used(self, key: Key) -> bool:
        if key.kind is Kind.RNG:  # then the model itself must draw from it
            has_its_ranks = self.run.ranks == self.reference.ranks
            return has_its_ranks and not self.same_first_loss and key in self.draws(self.number)
        if key.kind is Kind.MODE:
            return not self.same_first_loss and not key.model
        if key.role is Role.HOOK or (key.role is Role.UNSAVED_BUFFER and not self.lines_up):
            return False  # it may be a hook's scratch space, or a cache
        return key not in self.noise.unsteady if key.kind is Kind.DATA else _is_state(key)

    def _is_set_anew(self, key: Key) -> bool:
        is_buffer = key.role in (Role.BUFFER, Role.UNSAVED_BUFFER)
        if not (is_buffer or may_be_rebuilt(key)) or not self._right:
            return False
        if self.is_resized(key, self.number):
            return True
        if not self.lines_up:
            return False
        actual, expected = self.starts
        # A checkpoint keeps rank 0's buffers, which DDP sends to the others in each forward pass.
        if is_buffer and key.rank and actual.get(key) == expected.get(key._replace(rank=0)):
            return True
        step = self.run.steps[0]
        has_ends = is_buffer or (step.is_whole and self._right.is_whole)
        return has_ends and step.end.get(key) == self._right.end.get(key)


def _is_state(key: Key) -> bool:
    return key.is_tensor or is_training(key)


def _left(run: Recording, number: int) -> State:
    states = (at_rank(e.left | e.after, rank) for rank, e in run.entries[number].items())
    return {key: value for state in states for key, value in state.items()}


def _same_split(link: Link) -> bool:
    """Whether the two runs have as many micro-batches, in a step that is whole in both."""
    run, reference = link.run, link.reference
    number = next((n for n in run.numbers[1:] if n in reference.entries), run.numbers[0])
    ours, theirs = (
        [len(entry.micro_batches) for entry in each.entries.get(number, {}).values()]
        for each in (run, reference)
    )
    return not link.other_command or ours == theirs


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
    return (
        run
        if ranks == run.entries[number]
        else replace(run, entries={**run.entries, number: ranks})
    )
