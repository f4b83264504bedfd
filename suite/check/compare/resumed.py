"""One resumed run beside the uninterrupted one: what differs at the resume, and in each step."""

from collections.abc import Sequence
from functools import cached_property

from sameloss.common.recording.history import Step
from sameloss.common.recording.state import kind_of
from sameloss.suite.check.compare.pooling import pooled
from sameloss.suite.check.compare.tolerance import Tolerance, differing, moving
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.recording import Recording, State


class Resumed:
    """`earlier` are the runs that wrote to its folder. It must have made a step."""

    def __init__(
        self,
        run: Recording,
        reference: Recording,
        earlier: Sequence[Recording],
        unsteady: frozenset[str],
        other_command: bool,
        losses_only: bool = False,
    ) -> None:
        self.number, self.other_command, self.earlier = run.numbers[0], other_command, earlier
        shapes = [{r: entry.shapes for r, entry in each.first.items()} for each in (run, reference)]
        # Whether tensors are compared.
        self.is_whole = not losses_only and (not other_command or shapes[0] == shapes[1])
        # With rounding noise, only the run that saved had the very bits that must come back.
        saver = next((each for each in reversed(earlier) if self.number in each.entries), reference)
        self._saver_ended = earlier[-1] if saver is reference else None
        later = [n for n in run.numbers[1:] if n in reference.entries][:1] or [self.number]
        self._same_split = not other_command or all(
            run.micro_batches(n) == reference.micro_batches(n) for n in later
        )
        if self.is_whole and self._same_split:
            reference, saver = (each.aligned(self.number, run) for each in (reference, saver))
            run = run.aligned(self.number, reference)
        self.run, self.reference, self._saver = run, reference, saver
        self.moving = moving(reference.steps)
        # State that is noisy is still loaded exactly. State that is unseeded is not compared.
        self._unsteady = {
            k for k in unsteady if not state_keys.is_tensor(k) or k not in self.moving
        }

    def pairs(self, tolerance: Tolerance) -> list[tuple[Step, Step]]:
        """Each resumed step, and the uninterrupted one with its number."""
        runs = [[tolerance.visible(s) for s in each.steps] for each in (self.run, self.reference)]
        ours, theirs = runs if self.is_whole else pooled(runs)
        by_number = {step.number: step for step in theirs}
        return [(step, by_number[step.number]) for step in ours if step.number in by_number]

    @cached_property
    def starts(self) -> tuple[Step, Step]:
        """The state as the first step began, and what it should have been."""
        actual, expected = self.run.start(self.number), self._saver.start(self.number)
        ended = self._saver_ended
        if ended and ended.numbers[-1] in self.reference.entries:
            last, right = ended.steps[-1], self.reference.step(ended.numbers[-1])
            noisy = filter(state_keys.is_tensor, differing(last, right))
            expected |= {k: last.fingerprints[k] for k in noisy if k in last.fingerprints}
        if not self.is_whole:
            actual = expected = {}
        # An update that a loss scaler skipped has shown no optimizer.
        if not all(self._has_update(each) for each in (self.run, self._saver)):
            for kind in ("optimizer", "parameters", "scheduler"):
                actual, expected = (_without(each, kind) for each in (actual, expected))
        return (
            Step(self.number, 0, fingerprints=self._steady(actual)),
            Step(self.number, 0, fingerprints=self._steady(expected)),
        )

    @cached_property
    def unseeded_and_lost(self) -> list[str]:
        """State that no seed fixes, and that is not as the run that saved it had it."""
        if not self.is_whole or (self._saver_ended and not self._saver_ended.steps):
            return []
        actual, drawn = self.run.start(self.number), self.reference.drawn(self.reference.numbers[1])
        expected = self._saver.start(self.number)
        if self._saver_ended:
            expected = self._saver_ended.steps[-1].fingerprints
        return [
            key
            for key in sorted(self._unsteady & actual.keys() & expected.keys())
            if actual[key] != expected[key]
            and (key in drawn or (kind_of(key) == "parameters" and state_keys.UNSAVED not in key))
        ]

    @property
    def saw_start(self) -> bool:
        return any(kind_of(key) == "parameters" for key in self.starts[0].fingerprints)

    @cached_property
    def at_start(self) -> list[str]:
        """The keys that differ at the resume, except caches that were or will be built anew."""
        return [key for key in differing(*self.starts) if not self._is_cache(key)]

    @property
    def same_first_loss(self) -> bool:
        saver = self._saver
        return (
            self.number in saver.entries and saver.step(self.number).loss == self.run.steps[0].loss
        )

    def drawn(self, key: str, first: int, last: int) -> bool:
        """Whether the uninterrupted run drew from a generator during these steps."""
        earlier = [step for step in self.reference.steps if step.number < first]
        during = [step for step in self.reference.steps if first <= step.number <= last]
        return key in moving([*earlier[-1:], *during])

    def drawn_for_the_batch(self, key: str, number: int) -> bool:
        earlier = [step for step in self.reference.steps if step.number < number]
        at_forward = self.reference.start(number).get(key)
        return bool(earlier) and at_forward not in (None, earlier[-1].fingerprints.get(key))

    def drawn_by_the_model(self, key: str) -> bool:
        if self.number not in self.reference.entries:
            return False
        after = self.reference.step(self.number).fingerprints.get(key)
        return self.reference.start(self.number).get(key) != after

    def was_resized(self, key: str, step: Step, right: Step) -> bool:
        shapes = {each.fingerprints.get(key, "").rpartition(" ")[0] for each in (step, right)}
        return state_keys.UNSAVED in key and len(shapes) > 1

    def _is_cache(self, key: str) -> bool:
        if not state_keys.may_be_a_cache(key) or self.number not in self.reference.entries:
            return False
        after = self.run.steps[0], self.reference.step(self.number)
        same_again = after[0].fingerprints.get(key) == after[1].fingerprints.get(key)
        return same_again or self.was_resized(key, *self.starts)

    def _has_update(self, run: Recording) -> bool:
        return all(entry.before for entry in run.entries.get(self.number, {}).values())

    def _steady(self, state: State) -> State:
        kept = {key: value for key, value in state.items() if key not in self._unsteady}
        return kept if self._same_split else _without(kept, "data")


def _without(state: State, kind: str) -> State:
    return {key: value for key, value in state.items() if kind_of(key) != kind}
