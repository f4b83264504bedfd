"""Decides from their recorded runs whether two trainers compute the same losses."""

from dataclasses import replace

from sameloss.suite.check.compare.pooling import pooled
from sameloss.suite.check.compare.tolerance import (
    CannotTell,
    differing,
    measure,
    missing_rank_notes,
    rounding,
)
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.recording import Recording
from sameloss.suite.judge.mismatches import Mismatches
from sameloss.suite.judge.verdict import Verdict

HINTS = {
    state_keys.ELEMENTS: ("data", "batches"),
    state_keys.RATES: ("scheduler", "learning rates"),
}


def judge_against(
    reference: Recording,
    twin: Recording,
    other: Recording,
    rtol: float | None = None,
    losses_only: bool = False,
) -> Verdict:
    """Only losses decide, since the two may store a batch or learning rate in different forms."""
    tolerance = measure(reference, [twin], rtol)
    if rtol is None:
        tolerance = max(rounding([reference, other]), tolerance, key=lambda each: each.rtol)
    verdict = Verdict(notes=list(tolerance.notes))
    ours_pooled, theirs_pooled = pooled([reference.steps, other.steps])
    shift = reference.numbers[0] - other.numbers[0]
    if shift:
        verdict.notes.append(
            f"Step {other.numbers[0]} of the port counts as step {reference.numbers[0]}."
        )
    steps = [replace(step, number=step.number + shift, rate=None) for step in theirs_pooled]
    expected = [replace(step, rate=None) for step in ours_pooled]
    mismatches = Mismatches(tolerance.standard("original", expected), verdict)
    mismatches.follow_steps(other.label, steps)
    if first := mismatches.first():
        verdict.problems.append(f"The port leaves the original at step {first.step}: {first.text}.")
        for name, (kind, plural) in HINTS.items():
            apart = (s.number for s, right in mismatches.pairs if f"{name}@" in differing(s, right))
            if (since := next(apart, None)) is not None and since <= first.step:
                verdict.lost.append(kind)
                verdict.problems.append(f"Their {plural} differ at step {since}.")
        return verdict
    if problem := missing_step(reference, other):
        verdict.problems.append(problem)
        return verdict
    if mismatches.compared < 2:
        raise CannotTell("Only one step could be compared, so no update was. Raise --steps.")
    verdict.notes += missing_rank_notes([reference, other], losses_only)
    return verdict


def missing_step(reference: Recording, other: Recording) -> str | None:
    """Their first steps count as the same one."""
    shift = reference.numbers[0] - other.numbers[0]
    ours, theirs = set(reference.numbers), {number + shift for number in other.numbers}
    for number in sorted(ours ^ theirs):
        lacking_run, its_steps = (other, theirs) if number in ours else (reference, ours)
        if number < max(its_steps) or not lacking_run.halted:
            return f"Only one of the two commands makes step {number}."
    return None
