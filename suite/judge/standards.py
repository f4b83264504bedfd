"""The standards that a history is compared with: the referee, or another run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sameloss.common.arrays import Array, largest
from sameloss.common.recording.history import History, Snapshot, Step
from sameloss.common.referee.bounds import Bounded, Referee
from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.dtypes import EPSILONS

STATE_MOMENTS = ("saving", "stepped", "end")


@dataclass(frozen=True)
class Expected:
    """The values that a step should have, and the largest gaps that are allowed."""

    step: Step
    loss_bound: float = 0.0
    norm_bound: float = 0.0
    misrouted: str | None = None  # describes a token that went to the wrong experts
    near_ties: int = 0


class Standard(Protocol):
    """Gives the expected values for what a run recorded. A method returns None if it has no such
    values, or if `record` is its own and so would be compared with itself."""

    name: str

    def step(self, record: Step) -> Expected | None: ...

    def snapshot(self, record: Snapshot) -> Mapping[str, Bounded] | None: ...

    def logits(self, step: int, record: Array) -> Bounded | None: ...

    def tokens(self, step: int, prompt: int, record: list[list[int]]) -> list[list[int]] | None: ...


class TheReferee:
    name = "the referee"

    def __init__(self, referee: Referee) -> None:
        self.referee = referee

    def step(self, record: Step) -> Expected:
        truth = self.referee.truth(record.number)
        norm = float(truth.gradient_norm.value) if truth.gradients else None
        step = Step(record.number, float(truth.loss.value), truth.rate, norm, truth.samples)
        bounds = float(truth.loss.bound), float(truth.gradient_norm.bound)
        return Expected(step, *bounds, truth.misrouted, truth.near_ties)

    def snapshot(self, record: Snapshot) -> Mapping[str, Bounded]:
        if record.moment == "gradient":
            return self.referee.truth(record.step).gradients
        return self.referee.state(record.step)

    def logits(self, step: int, record: Array) -> Bounded:
        return self.referee.held_out_logits(step)

    def tokens(self, step: int, prompt: int, record: list[list[int]]) -> list[list[int]]:
        return self.referee.continuations(step, prompt)


class AnotherRun:
    """Expects what another run first recorded at each step, exactly or to `within`'s bounds."""

    def __init__(self, name: str, chain: Sequence[History], within: Standard | None = None) -> None:
        self.name, self._within = name, within
        self._steps = {s.number: s for history in chain[::-1] for s in history.steps[::-1]}
        self._snapshots = {
            (snapshot.moment == "gradient", snapshot.step): snapshot
            for history in chain[::-1]
            for snapshot in history.at("gradient", *STATE_MOMENTS)[::-1]
        }
        self._logits = {step: x for history in chain[::-1] for step, x in history.logits[::-1]}
        self._tokens = {(s, p): x for history in chain[::-1] for s, p, x in history.tokens[::-1]}

    def step(self, record: Step) -> Expected | None:
        own = self._steps.get(record.number)
        if own is None or own is record:
            return None
        bounds = self._within and self._within.step(own)
        return Expected(own, bounds.loss_bound, bounds.norm_bound) if bounds else Expected(own)

    def snapshot(self, record: Snapshot) -> Mapping[str, Bounded] | None:
        own = self._snapshots.get((record.moment == "gradient", record.step))
        if own is None or own is record:
            return None
        bounds = (self._within and self._within.snapshot(own)) or {}
        return {
            key: Bounded(value, bounds[key].bound if key in bounds else 0.0)
            for key, value in own.tensors.items()
        }

    def logits(self, step: int, record: Array) -> Bounded | None:
        own = self._logits.get(step)
        if own is None or own is record:
            return None
        bounds = self._within and self._within.logits(step, own)
        return Bounded(own, bounds.bound if bounds else 0.0)

    def tokens(self, step: int, prompt: int, record: list[list[int]]) -> list[list[int]] | None:
        own = self._tokens.get((step, prompt))
        return None if own is record else own


class Spread(AnotherRun):
    """Takes bounds from the gaps between two identical runs. They are zero if there are none."""

    def __init__(self, history: History, twin: History) -> None:
        super().__init__("its twin", [twin])
        pairs = list(zip(history.steps, twin.steps, strict=True))
        self.loss = max((abs(a.loss - b.loss) for a, b in pairs), default=0.0)
        norms = (abs((a.gradient_norm or 0) - (b.gradient_norm or 0)) for a, b in pairs)
        self.norm = max(norms, default=0.0)
        # Two losses can round to the same value and hide a spread that the gradients show.
        if self.norm or self.loss:
            self.loss = max(self.loss, *(float(np.spacing(np.float32(a.loss))) for a, _ in pairs))

    def step(self, record: Step) -> Expected:
        return Expected(record, MULTIPLE * self.loss, MULTIPLE * self.norm)

    def snapshot(self, record: Snapshot) -> Mapping[str, Bounded]:
        twin = super().snapshot(record) or {}
        return {
            key: self._apart(value, twin[key].value)
            for key, value in record.tensors.items()
            if key in twin and value.ndim and value.dtype.kind == "f"
        }

    def logits(self, step: int, record: Array) -> Bounded | None:
        twin = super().logits(step, record)
        return twin and self._apart(record, twin.value)

    def _apart(self, value: Array, twin: Array) -> Bounded:
        floor = EPSILONS["float32"] * largest(value) if self.loss else 0.0
        return Bounded(value, MULTIPLE * max(largest(value - twin), floor))
