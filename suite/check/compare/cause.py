"""Infers which state a resume lost, from the first step that differs.

The probe sees state only after a step, when one lost item has already changed many others. So the
cause is inferred from what differs together with what does not. Equal losses rule out every input
of the forward pass, and equal optimizer moments rule out the gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sameloss.common.assertions import within
from sameloss.common.recording.history import Step
from sameloss.common.recording.state import SCALE, kind_of
from sameloss.suite.check.compare.tolerance import differing, moving
from sameloss.suite.check.probe import state_keys

_DATA = (state_keys.BATCH, state_keys.ELEMENTS)


class Cause(NamedTuple):
    """A kind of state that may have been lost, and the reason to think so."""

    kind: str  # empty if the probe saw too little to name one
    why: str


class Evidence:
    """What the probe saw after a resume, and the causes that follow from it.

    `pairs` are (resumed, uninterrupted) steps, from the resume to the first step that differs.
    """

    def __init__(
        self, pairs: Sequence[tuple[Step, Step]], reference: Sequence[Step], rtol: float, ranks: int
    ) -> None:
        self._pairs, self._reference, self._ranks = pairs, reference, ranks
        self._step, self._right = pairs[-1]
        self._off = differing(self._step, self._right)
        self._moving = moving(reference)
        self._same_loss = within(self._step.loss, self._right.loss, rtol * abs(self._right.loss))

    def causes(self) -> list[Cause]:
        """Return the possible causes, with the most likely one first."""
        if shifted := self._shifted():
            return [shifted]
        rate, count = (
            self._named(state_keys.RATES),
            self._named(*state_keys.COUNTS, state_keys.SETTINGS),
        )
        position = [k for k in self._off if kind_of(k) == "scheduler" and k not in rate]
        data = self._blame("data", self._named(*_DATA))
        scaler = self._blame("scaler", self._named(SCALE))
        if scaler:  # a wrong scale may have skipped this update, which is then not counted
            before = self._before(self._right).fingerprints
            count = [key for key in count if self._step.fingerprints.get(key) != before.get(key)]
        optimizer = self._blame("optimizer", count)
        scheduler = self._blame("scheduler", rate + position if rate else [])
        # Torch keeps the learning rate in the optimizer, and many schedulers compute the next one
        # from it. So a lost optimizer can explain a wrong learning rate.
        position_ok = not position and self._sees_schedule()
        if data or not self._same_loss:
            forward_causes = data + self._generators() + scaler or self._forward(count + rate)
            return forward_causes + ([] if optimizer and position_ok else scheduler) + optimizer
        moments = [] if optimizer or scaler else self._moments()
        # With the count restored, noise added to the gradient is likelier than lost moments.
        if moments and self._has(*state_keys.COUNTS) and (generators := self._generators()):
            return generators + scheduler + moments
        optimizer += moments
        found = (
            scaler
            + ([] if optimizer and position_ok else scheduler)
            + optimizer
            + self._frozen_weights()
        )
        return found or self._unseen_update(position)

    def _forward(self, others: list[str]) -> list[Cause]:
        """Explain a wrong loss when the batch and the generators that were used are right."""
        if len(self._pairs) == 1:
            if frozen := self._frozen_weights(buffers=False):
                return frozen
            if not self._has(*_DATA):
                return [Cause("", "It is the data or the parameters: give the probe `batch=`.")]
            why = (
                "The first loss differs on the same batch and random state. If the weights are "
                "loaded, look for state that the probe cannot see, such as a generator object."
            )
            return [Cause("parameters", why)]
        if any(kind_of(key) == "parameters" for key in self._right.fingerprints):
            hint = (
                ""
                if self._has(state_keys.BATCH)
                else " It may be the data: give the probe `batch=`."
            )
            return [Cause("", f"All that the probe sees was right until this step.{hint}")]
        if others:
            return []
        if self._has(state_keys.RATES) and (len(self._pairs) == 2 or self._has(*_DATA)):
            why = "The first loss and the rate are right, and the loss after an update is not."
            return [Cause("optimizer", why)]
        why = (
            "The first loss is right, so the parameters came back. To learn more, give the probe "
            "`model=`, `optimizer=`, `scheduler=` and `batch=`."
        )
        return [Cause("", why)]

    def _moments(self) -> list[Cause]:
        """Blame the optimizer's moments that differ. The forward pass was the same, and moments do
        not depend on the learning rate."""
        slots = [k for k in self._off if kind_of(k) == "optimizer" and "/master@" not in k]
        return self._blame("optimizer", slots)

    def _unseen_update(self, position: list[str]) -> list[Cause]:
        """Explain wrong parameters when the loss, moments and next learning rate are right."""
        if not self._has(state_keys.RATES):
            why = "It is the optimizer or the scheduler: give the probe `optimizer=`."
            return [Cause("", f"The loss is right and the update is not. {why}")]
        if found := self._blame("scheduler", position) or self._generators():
            return found
        why = "The same loss and moments gave other parameters"
        if any(state_keys.name_of(key) == state_keys.RATES for key in self._moving):
            return [Cause("scheduler", f"{why}: the update used another rate, or master weights.")]
        return [Cause("optimizer", f"{why}: look at its settings and master weights.")]

    def _frozen_weights(self, buffers: bool = True) -> list[Cause]:
        """Weights that no update touches differ only if they were not loaded."""
        keys = [
            key
            for key in self._off
            if kind_of(key) == "parameters"
            and (key not in self._moving or (buffers and state_keys.BUFFER in key))
        ]
        return self._blame("parameters", keys)

    def _generators(self) -> list[Cause]:
        """Blame the random generators that differ and that this step drew from."""
        suspects = self._drawn(*self._pairs[-1])
        if not any(map(state_keys.is_tensor, self._right.fingerprints)):
            # The last update may be the cause, so rule out generators that differed without harm.
            suspects -= {key for pair in self._pairs[:-1] for key in self._drawn(*pair)}
        return self._blame("rng", sorted(suspects), ", and this step drew from it")

    def _drawn(self, step: Step, right: Step) -> set[str]:
        changed = differing(self._before(right), right)
        return {key for key in differing(step, right) if kind_of(key) == "rng" and key in changed}

    def _before(self, right: Step) -> Step:
        """Return the step before `right`. There always is one, since a run that starts at the first
        step has not resumed."""
        return [each for each in self._reference if each.number < right.number][-1]

    def _shifted(self) -> Cause | None:
        """Detect a resume from the wrong step: every counter has another step's value."""
        if self._same_loss or len(self._pairs) > 1:
            return None
        clocks = [
            key
            for key in self._moving
            if kind_of(key) in ("scheduler", "rng") or state_keys.name_of(key) in state_keys.COUNTS
        ]
        if len({kind_of(key) for key in clocks if key in self._off}) < 2:
            return None
        for other in self._reference[1:]:  # the first step's values are those of lost state
            if all(
                self._step.fingerprints.get(key) == other.fingerprints.get(key) for key in clocks
            ):
                why = (
                    f"What it calls step {self._step.number} has the counters of step "
                    f"{other.number}: it goes on from the wrong step."
                )
                return Cause("data", why)
        return None

    def _sees_schedule(self) -> bool:
        names = map(state_keys.name_of, self._right.fingerprints)
        return any(kind_of(name) == "scheduler" and name != state_keys.RATES for name in names)

    def _has(self, *names: str) -> bool:
        return any(state_keys.name_of(key) in names for key in self._right.fingerprints)

    def _named(self, *names: str) -> list[str]:
        return [key for name in names for key in self._off if state_keys.name_of(key) == name]

    def _blame(self, kind: str, keys: list[str], remark: str = "") -> list[Cause]:
        if not keys:
            return []
        text = describe_difference(keys, self._step, self._right, self._ranks)
        return [Cause(kind, f"{text.replace('the', 'The', text.startswith('the '))}{remark}.")]


def describe_difference(keys: Sequence[str], step: Step, right: Step, ranks: int) -> str:
    """Describe how the first of these keys differs, with its values if it is a counter."""
    key = keys[0]
    text, others = state_keys.described(key, ranks), sum(map(state_keys.is_tensor, keys[1:]))
    if state_keys.is_tensor(key):
        return f"{text} and {others} more differ" if others else f"{text} differs"
    if kind_of(key) in ("data", "rng") or state_keys.name_of(key) == state_keys.SETTINGS:
        return f"{text} differs"
    actual, expected = step.fingerprints.get(key, "missing"), right.fingerprints.get(key, "none")
    return f"{text} is {actual}, expected {expected}"
