"""How closely another run must follow the uninterrupted one, and which values are compared."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from sameloss.common.recording.history import History, Step
from sameloss.common.recording.state import SCALE, kind_of
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.log import PROBE
from sameloss.suite.check.recording import Recording
from sameloss.suite.judge.standards import AnotherRun, Expected
from sameloss.suite.results import Difference

# Each dtype's epsilon, and by how many epsilons two correct computations may differ. The 16-bit
# types get few, because their sums are accumulated in float32.
ROUNDING = {
    "bfloat16": (2.0**-7, 2),
    "float16": (2.0**-10, 2),
    "float32": (2.0**-23, 128),
    "float64": (2.0**-52, 128),
}
# Runs that share fewer than half of float32's digits differ by more than rounding.
NOISE_LIMIT = math.sqrt(ROUNDING["float32"][0])


class CannotTell(Exception):
    """The runs allow no verdict. The message says what to do about it."""

    differences: tuple[Difference, ...] = ()  # the state that was seen to differ


@dataclass(frozen=True)
class Tolerance:
    """The differences between two runs that do not count as a mismatch."""

    rtol: float = 0.0  # the relative bound on each loss
    ignored: frozenset[str] = frozenset()  # keys that differ even between uninterrupted runs
    tensors: bool = True  # whether the fingerprints of tensors are compared
    notes: tuple[str, ...] = ()

    def visible(self, step: Step) -> Step:
        kept = {
            key: value
            for key, value in step.fingerprints.items()
            if key not in self.ignored and (self.tensors or not state_keys.is_tensor(key))
        }
        has_rate = any(state_keys.name_of(key) == state_keys.RATES for key in kept)
        return replace(step, fingerprints=kept, rate=step.rate if has_rate else None)

    def standard(self, name: str, steps: list[Step]) -> AnotherRun:
        return AnotherRun(name, [History(steps)], _Relative(self.rtol))


class _Relative(AnotherRun):
    def __init__(self, rtol: float) -> None:
        super().__init__("rounding", [])
        self._rtol = rtol

    def step(self, record: Step) -> Expected:
        return Expected(record, self._rtol * abs(record.loss))


def measure(
    reference: Recording, repeats: Sequence[Recording], rtol: float | None = None
) -> Tolerance:
    """Measure the tolerance from runs that were not resumed. The first repeat must be complete, and
    the others may stop early."""
    _require_usable(reference, repeats)
    pairs = [pair for run in repeats for pair in zip(run.steps, reference.steps, strict=False)]
    unsteady = frozenset(key for pair in pairs for key in differing(*pair))
    spread = max(relative_gap(*pair) for pair in pairs)
    limit = max(NOISE_LIMIT, rtol or 0.0)
    if spread > limit:
        step, right = next(pair for pair in pairs if relative_gap(*pair) > limit)
        keys = sorted(key for key in differing(step, right) if kind_of(key) in ("data", "rng"))
        suspects = ", ".join(dict.fromkeys(state_keys.described(key, 1) for key in keys))
        raise CannotTell(
            f"The command does not repeat itself: two uninterrupted runs have losses "
            f"{right.loss:.7g} and {step.loss:.7g} at step {step.number}."
            + (f" They also differ in {suspects}." if suspects else "")
            + "\nSeed every generator and the data order, and choose deterministic kernels."
        )
    trained = (key for key in unsteady & moving(reference.steps) if kind_of(key) != "extra")
    drifting = sorted(k for k in trained if state_keys.is_tensor(k) and state_keys.is_training(k))
    found = Tolerance(0.0, unsteady, not drifting)
    if spread or drifting:
        # Two losses can round to the same float32 and so hide a spread.
        bound = MULTIPLE * max(spread, ROUNDING["float32"][0])
        note = (
            f"The command has rounding noise: uninterrupted runs differ by {spread:.2g} of the "
            f"loss. The bound is {bound:.2g} of the loss, {MULTIPLE} times that spread or "
            "float32's epsilon, whichever is more."
        )
        if not spread:
            note += f" They differ in {state_keys.described(drifting[0], len(reference.ranks))}."
        found = replace(found, rtol=bound, notes=(note,))
    if rtol is not None:
        note = f"The bound is {rtol:.2g} of the loss, from --rtol."
        found = replace(found, rtol=rtol, tensors=found.tensors and not rtol, notes=(note,))
    return found


def coarsest_type(runs: Iterable[Recording]) -> str:
    """Among those of the parameters, the loss and any autocast. A loss scaler implies float16."""
    types: set[str] = set()
    for run in runs:
        scaled = any(SCALE in entry.fingerprints for entry in run.first.values())
        types |= (run.types & ROUNDING.keys() or {"float32"}) | ({"float16"} if scaled else set())
    return next(name for name in ROUNDING if name in types)


def rounding(runs: Iterable[Recording]) -> Tolerance:
    name = coarsest_type([run for run in runs if run.steps])
    epsilon, multiple = ROUNDING[name]
    note = f"The bound is {multiple * epsilon:.2g} of the loss, {multiple} times {name}'s epsilon."
    return Tolerance(multiple * epsilon, tensors=False, notes=(note,))


def missing_rank_notes(runs: Sequence[Recording], losses_only: bool) -> list[str]:
    """Return a note if only some ranks of a run were seen. Unless the user has asked for the
    losses alone, that allows no pass."""
    notes = [
        f"Only {len(run.ranks)} of {run.world} ranks "
        f"{'called the probe' if run.channel == PROBE else 'made steps'}: the rest went unseen."
        for run in runs
        if 0 < len(run.ranks) < run.world
    ]
    if notes and not losses_only:
        raise CannotTell(f"{notes[0]}\nCall the probe on every rank, or pass --losses-only.")
    return notes[:1]


def differing(step: Step, other: Step) -> list[str]:
    ours, theirs = step.fingerprints, other.fingerprints
    return [
        key
        for key in {**theirs, **ours}
        if ours.get(key) != theirs.get(key)
        and ((key in ours and key in theirs) or not state_keys.may_be_unseen(key))
    ]


def moving(steps: Sequence[Step]) -> set[str]:
    """The keys whose fingerprints change during these steps."""
    return {key for pair in pairwise(steps) for key in differing(*pair)}


def relative_gap(step: Step, right: Step) -> float:
    gap = abs(step.loss - right.loss)
    return gap and (gap / abs(right.loss) if right.loss and math.isfinite(gap) else math.inf)


def _require_usable(reference: Recording, repeats: Sequence[Recording]) -> None:
    for step in reference.steps:
        if not math.isfinite(step.loss):
            raise CannotTell(
                f"The loss is {step.loss} at step {step.number} with no interruption. Fix that "
                "first, or end the runs before it with --steps."
            )
    if len({step.loss for step in reference.steps}) == 1 and not any(
        map(state_keys.is_tensor, moving(reference.steps))
    ):
        raise CannotTell(
            f"The loss is {reference.steps[0].loss:.7g} at every step, so any resume would match. "
            "Give the probe the training loss, and let it see two steps or more."
        )
    for index, run in enumerate(repeats):
        wanted = reference.numbers[: max(len(run.steps), 1) if index else None]
        if run.numbers != wanted:
            raise CannotTell(
                f"Started on a fresh folder, the command made {span(reference.numbers)} once and "
                f"{span(run.numbers)} another time.\nIt must keep its checkpoints in {{dir}} "
                "($SAMELOSS_DIR), and look for them nowhere else."
            )
        if run.ranks != reference.ranks:
            raise CannotTell(
                f"Ranks {list(reference.ranks)} made steps in one run, and "
                f"{list(run.ranks)} in another. If it calls the probe, it must on every rank."
            )


def span(numbers: Sequence[int]) -> str:
    if len(numbers) < 2:
        return f"step {numbers[0]}" if numbers else "no step"
    return f"steps {numbers[0]} to {numbers[-1]}"
