"""Learns from the uninterrupted runs how closely another run must follow them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sameloss.common.assertions import within
from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.dtypes import EPSILONS
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import (
    Pair,
    changing,
    differing,
    is_training,
    paired,
    relative_gap,
)
from sameloss.suite.check.recording import Recording, Step
from sameloss.suite.check.verdict import Finding
from sameloss.suite.results import Gaps

# By how many epsilons two correct computations may differ. The 16-bit types get few, because their
# sums are accumulated in float32.
MULTIPLES = {"bfloat16": 2, "float16": 2, "float32": 128, "float64": 128}
# Runs that share fewer than half of float32's digits differ by more than rounding.
NOISE_LIMIT = math.sqrt(EPSILONS["float32"])


@dataclass(frozen=True)
class Bound:
    rtol: float = 0.0  # the share by which each loss may differ
    is_exact: bool = True  # whether tensors must have the same bits after each step
    origin: Finding | None = None
    unsteady: frozenset[Key] = frozenset()  # what differs even between two runs of one command
    last: float = math.inf  # no loss is compared after this step
    ending: Finding | None = None  # why not

    def compares(self, key: Key) -> bool:
        return key not in self.unsteady and (self.is_exact or not key.is_tensor)

    def holds(self, step: Step, right: Step) -> bool:
        return step.number > self.last or within(step.loss, right.loss, self.rtol * abs(right.loss))

    def gaps(self, label: str, pairs: Sequence[Pair]) -> Gaps:
        rows = ((a.number, abs(a.loss - b.loss), self.rtol * abs(b.loss)) for a, b in pairs)
        return Gaps(label, *zip(*rows, strict=True))


def obstacle(
    reference: Recording, repeats: Sequence[Recording], rtol: float | None
) -> Finding | None:
    """Find what keeps the runs from serving as a reference.

    The first of the repeats must be complete, and the others may stop early."""
    if flaw := unusable(reference):
        return flaw
    for index, run in enumerate(repeats):
        if difference := unlike(reference, run, may_stop=bool(index)):
            return difference
    for step, right in _pairs(reference, repeats):
        if relative_gap(step, right) > max(NOISE_LIMIT, rtol or 0.0):
            keys = [k for k in differing(step.end, right.end) if k.kind in (Kind.DATA, Kind.RNG)]
            return Finding("not_repeatable", step=step, right=right, keys=keys)
    return None


def unusable(run: Recording) -> Finding | None:
    """Find what makes a run's losses say nothing."""
    steps = run.steps
    if broken := [step for step in steps if not math.isfinite(step.loss)]:
        return Finding("loss_not_finite", step=broken[0])
    if len({step.loss for step in steps}) == 1 and not any(k.is_tensor for k in changing(steps)):
        return Finding("loss_constant", step=steps[0])
    return None


def unlike(reference: Recording, run: Recording, may_stop: bool = True) -> Finding | None:
    """Find what shows that two runs on fresh folders did not start alike."""
    if run.numbers != reference.numbers[: max(len(run.steps), 1) if may_stop else None]:
        return Finding("not_fresh", reference=reference, run=run)
    if run.ranks != reference.ranks:
        return Finding("ranks_vary", reference=reference, run=run)
    return None


def measure(reference: Recording, repeats: Sequence[Recording], rtol: float | None) -> Bound:
    """Return the bound on another run, from how far these differ."""
    pairs = _pairs(reference, repeats)
    unsteady = frozenset(key for step, right in pairs for key in differing(step.end, right.end))
    spread = max(relative_gap(*pair) for pair in pairs)
    trained = (key for key in unsteady & changing(reference.steps) if key.kind is not Kind.EXTRA)
    noisy = sorted(key for key in trained if key.is_tensor and is_training(key))
    if rtol is not None:
        return Bound(rtol, not noisy and not rtol, Finding("given_bound", bound=rtol), unsteady)
    if not spread and not noisy:
        return Bound(unsteady=unsteady)
    # Two losses can round to the same float32, and so hide a spread.
    rtol = MULTIPLE * max(spread, EPSILONS["float32"])
    origin = Finding("noise_bound", bound=rtol, spread=spread, keys=[] if spread else noisy[:1])
    return Bound(rtol, not noisy, origin, unsteady)


def coarsest_type(runs: Iterable[Recording]) -> str:
    """Pick it among those of the parameters, the loss and any autocast. A scaler means float16."""
    types: set[str] = set()
    for entries in (run.first.values() for run in runs if run.first):
        floats = {name for entry in entries for name in entry.types if name in EPSILONS}
        types |= floats or {"float32"}
        if any(key.role is Role.LOSS_SCALE for entry in entries for key in entry.after):
            types.add("float16")
    return next(name for name in EPSILONS if name in types)


def rounding_of(runs: Iterable[Recording]) -> float:
    """Return the share by which two right computations of a loss may differ."""
    dtype = coarsest_type(runs)
    return MULTIPLES[dtype] * EPSILONS[dtype]


def with_rounding(bound: Bound, runs: Iterable[Recording]) -> Bound:
    """Widen the bound, if need be, for runs that compute the same in another order."""
    dtype = coarsest_type(runs)
    rtol = MULTIPLES[dtype] * EPSILONS[dtype]
    origin = Finding("rounding_bound", bound=rtol, multiple=MULTIPLES[dtype], dtype=dtype)
    return Bound(rtol, False, origin, bound.unsteady) if rtol > bound.rtol else bound


def unseen_ranks(runs: Iterable[Recording]) -> Finding | None:
    """Find a run of which only some ranks were seen."""
    partial = (run for run in runs if 0 < len(run.ranks) < run.world)
    return next((Finding("ranks_unseen", seen=len(r.ranks), world=r.world) for r in partial), None)


def _pairs(reference: Recording, repeats: Sequence[Recording]) -> list[Pair]:
    return [pair for run in repeats for pair in paired(run.steps, reference.steps)]
