"""Finds where a history differs from its standard: the referee, or another run."""

import math
from dataclasses import dataclass

from sameloss.common.assertions import describe_gap, within
from sameloss.common.recording.history import History, Snapshot, Step
from sameloss.common.recording.state import kind_of, parameter_key
from sameloss.common.referee.bounds import held_out_loss
from sameloss.common.spec.phase import Load, Phase
from sameloss.common.spec.recipe import AVERAGE
from sameloss.common.state.keys import Kind
from sameloss.common.wording import abridged
from sameloss.suite.judge.standards import STATE_MOMENTS, Expected, Standard
from sameloss.suite.judge.tensors import compare_snapshot, compare_values
from sameloss.suite.judge.verdict import Verdict
from sameloss.suite.results import Difference, Gaps

# The parts of a step, in order.
PARTS = ("the data", "the forward pass", "the gradient", "the update", "evaluation", "generation")
# Schedulers that compute each learning rate from the last one round differently, in float64.
RATE_ROUNDING = 1e-12
NEAR_TIES = "The router met near ties. The referee took the run's side of each one within rounding."


@dataclass(frozen=True)
class Mismatch:
    step: int
    part: str
    text: str
    differences: tuple[Difference, ...] = ()

    @property
    def order(self) -> tuple[int, int]:
        return self.step, PARTS.index(self.part)


class Mismatches:
    """Compares histories with one standard, and collects every mismatch."""

    def __init__(self, standard: Standard, verdict: Verdict) -> None:
        self.standard, self.verdict = standard, verdict
        self.found: list[Mismatch] = []
        self.pairs: list[tuple[Step, Step]] = []
        self.compared = 0  # counted so that a check that compared nothing cannot pass

    def follow(self, phase: Phase, history: History) -> None:
        weights_only = any(isinstance(a, Load) and a.weights_only for a in phase.actions)
        for snapshot in history.at("gradient", *STATE_MOMENTS):
            self._snapshot(snapshot, weights_only)
        self.follow_steps(phase.label, history.steps)
        for step, logits in history.logits:
            if expected := self.standard.logits(step, logits):
                self.compared += 1
                compared = compare_values("logits", step, "", logits, *expected)
                if not self.verdict.weigh(compared.difference):
                    self.found.append(Mismatch(step, "evaluation", f"the held-out {compared}"))
                    continue
                # The loss moves by at most twice the largest change of a logit.
                losses = (held_out_loss(phase.recipe, each) for each in (logits, expected.value))
                self._number(
                    step, "evaluation", "held-out loss", *losses, 2 * float(expected.bound)
                )
        for step, prompt, tokens in history.tokens:
            if wanted := self.standard.tokens(step, prompt, tokens):
                self.compared += 1
                for got, right in zip(tokens, wanted, strict=True):
                    if got != right:
                        text = f"prompt {prompt} gives {got}, expected {right}"
                        self.found.append(Mismatch(step, "generation", text))

    def follow_steps(self, label: str, steps: list[Step]) -> None:
        matched = [(step, expected) for step in steps if (expected := self.standard.step(step))]
        for step, expected in matched:
            self._step(step, expected)
        if matched:
            rows = ((s.number, abs(s.loss - e.step.loss), e.loss_bound) for s, e in matched)
            self.verdict.gaps.append(
                Gaps(f"{label} against {self.standard.name}", *zip(*rows, strict=True))
            )

    def first(self, part: str | None = None) -> Mismatch | None:
        chosen = (each for each in self.found if part in (None, each.part))
        return min(chosen, key=lambda each: each.order, default=None)

    def _step(self, step: Step, expected: Expected) -> None:
        number, right = step.number, expected.step
        self.compared += 1
        self.pairs.append((step, right))
        if step.samples != right.samples:
            text = f"samples {list(step.samples)}, expected {list(right.samples)}"
            self.found.append(Mismatch(number, "the data", text))
        if expected.misrouted:
            self.found.append(Mismatch(number, "the forward pass", expected.misrouted))
        elif expected.near_ties:
            self.verdict.notes.append(NEAR_TIES)
        self._number(number, "the forward pass", "loss", step.loss, right.loss, expected.loss_bound)
        if step.gradient_norm is not None or right.gradient_norm is not None:
            norms = (
                math.nan if n is None else n for n in (step.gradient_norm, right.gradient_norm)
            )
            self._number(number, "the gradient", "gradient norm", *norms, expected.norm_bound)
        if not same_rate(step, right):
            text = f"learning rate {step.rate!r}, expected {right.rate!r}"
            self.found.insert(0, Mismatch(number, "the update", text))

    def _number(self, step: int, part: str, name: str, *values: float) -> None:
        actual, expected, bound = values
        self.verdict.weigh(Difference(name, step, abs(actual - expected), bound))
        if not within(*values):
            self.found.append(Mismatch(step, part, f"{name} {describe_gap(*values)}"))

    def _snapshot(self, snapshot: Snapshot, weights_only: bool) -> None:
        expected = self.standard.snapshot(snapshot)
        if not expected:
            return
        if weights_only:
            expected = {
                key: each
                for key, each in expected.items()
                if kind_of(key) is Kind.PARAMETERS and not key.startswith(parameter_key(AVERAGE))
            }
        # Equal state at the start says nothing yet about the run.
        self.compared += snapshot.step > 0
        compared = compare_snapshot(snapshot, expected)
        if off := [each for each in compared if not self.verdict.weigh(each.difference)]:
            off.sort(key=lambda each: -each.difference.ratio)
            part = "the gradient" if snapshot.moment == "gradient" else "the update"
            differences = tuple(each.difference for each in off)
            self.found.append(
                Mismatch(snapshot.step, part, abridged(off, joint=", and"), differences)
            )


def same_rate(step: Step, other: Step) -> bool:
    if step.rate is None or other.rate is None:
        return step.rate == other.rate
    return math.isclose(step.rate, other.rate, rel_tol=RATE_ROUNDING, abs_tol=1e-18)
