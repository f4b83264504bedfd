"""Judges a port by its losses alone, where its layers cannot be compared."""

from sameloss.common.state.keys import Kind, Role
from sameloss.suite.check import repeatability
from sameloss.suite.check.differences import differing, pooled
from sameloss.suite.check.messages import agreement, loss_differs, said, span
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Request
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, closest_of, verdict
from sameloss.suite.results import Result

HINTS = {
    Role.ELEMENTS: (Kind.DATA, "batches"),
    Role.LEARNING_RATE: (Kind.SCHEDULER, "learning rates"),
}


def judge_losses(
    request: Request, original: Recording, twin: Recording, port: Recording, reason: str
) -> Result:
    """Give the verdict on a port's losses. `reason` says why nothing else was compared.

    Only losses decide, since the two may store a batch or a learning rate in different forms."""
    bound = repeatability.measure(original, [twin], request.rtol)
    if request.rtol is None:
        bound = repeatability.with_rounding(bound, [original, port])
    notes = [said(bound.origin)] if bound.origin else []
    if shift := original.numbers[0] - port.numbers[0]:
        notes.append(f"Step {port.numbers[0]} of the port counts as step {original.numbers[0]}.")
    pairs = pooled((s._replace(number=s.number + shift) for s in port.steps), original.steps)
    gaps, lost = (bound.gaps("port against original", pairs),), []

    if first := next((pair for pair in pairs if not bound.holds(*pair)), None):
        outcome, number = FAIL, first[0].number
        lines = [f"The port leaves the original at step {number}: {loss_differs(first, bound)}."]
        for role, (kind, plural) in HINTS.items():
            apart = (
                a.number for a, b in pairs if any(k.role is role for k in differing(a.end, b.end))
            )
            if (since := next(apart, None)) is not None and since <= number:
                lost.append(str(kind))
                lines.append(f"Their {plural} differ at step {since}.")
    elif problem := missing_step(original, port):
        outcome, lines = FAIL, [problem]
    elif doubt := _doubt(request, original, port, len(pairs), reason):
        outcome, lines = CANNOT_TELL, [doubt]
    else:
        outcome, lines = PASS, [agreement(gaps)]
    if outcome != CANNOT_TELL:
        notes.append(f"This verdict rests on the losses alone: {reason}.")
    return verdict(
        outcome, *lines, lost=tuple(lost), notes=tuple(notes), gaps=gaps, closest=closest_of(gaps)
    )


def missing_step(original: Recording, port: Recording) -> str | None:
    """Name a step that only one of the two makes. Their first steps count as the same one."""
    shift = original.numbers[0] - port.numbers[0]
    ours, theirs = set(original.numbers), {number + shift for number in port.numbers}
    for number in sorted(ours ^ theirs):
        lacking_run, its_steps = (port, theirs) if number in ours else (original, ours)
        if number < max(its_steps) or not lacking_run.halted:
            return f"Only one of the two commands makes step {number}."
    return None


def _doubt(request: Request, original: Recording, port: Recording, steps: int, reason: str) -> str:
    if steps < 2:
        return "Only one step could be compared, so no update was. Raise --steps."
    if request.losses_only:
        return ""
    if original.has_tensors or port.has_tensors:
        return (
            f"The losses are the same in {span(original.numbers)}, but no tensor was compared: "
            f"{reason}. Wrong gradients can leave the losses as they are.\n"
            "To accept a verdict on the losses alone, pass --losses-only."
        )
    unseen = repeatability.unseen_ranks([original, port])
    return said(unseen) if unseen else ""
