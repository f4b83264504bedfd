"""A case's result, from how its phases ended and what they recorded."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sameloss.common.recording.history import History
from sameloss.common.spec.phase import Phase
from sameloss.common.spec.scenario import Case, Close, Identical, Scenario
from sameloss.suite.judge.checks import judge
from sameloss.suite.launch.pool import PhaseResult
from sameloss.suite.results import Curve, Result

MAX_DIFFERENCES = 200


def result_of(
    case: Case, runs: Sequence[PhaseResult], twins: Sequence[PhaseResult], device: str
) -> Result:
    every = [*runs, *twins]
    transports = {finished.history.facts.get("transport", "") for finished in every}
    result = Result(
        case.id,
        "pass",
        round(math.fsum(finished.seconds for finished in every), 2),
        device=device,
        transport=", ".join(sorted(transports - {""})),
        curves=tuple(
            curve(finished.phase.label, finished.history, role(finished.phase, case.scenario))
            for finished in runs
            if finished.history.steps
        ),
        repeat=case.repeat,
        workarounds=tuple(
            sorted({name for finished in every for name in finished.history.workarounds})
        ),
        unproven=tuple(sorted({what for finished in every for what in finished.history.unproven})),
    )
    strays = (finished for finished in every if not finished.as_planned)
    if astray := min(strays, key=lambda finished: finished.outcome.status == "skip", default=None):
        status, message = astray.outcome
        if status == "done":
            status, message = "fail", "It ran to its end, although it should have been stopped."
        if status != "skip":
            message = f"Phase {every.index(astray) + 1} ({astray.phase.label}): {message}"
        result = replace(result, status=status, message=message)
    else:
        histories: dict[Phase, History] = {finished.phase: finished.history for finished in runs}
        for twin in twins:
            histories[twin.phase] = replace(histories[twin.phase], twin=twin.history)
        verdict = judge(case.scenario, histories)
        result = replace(
            result,
            status="fail" if verdict.problems else "pass",
            message="\n".join(verdict.problems),
            lost=tuple(verdict.lost),
            notes=tuple(dict.fromkeys(verdict.notes)),
            closest=verdict.closest,
            differences=tuple(verdict.differences[:MAX_DIFFERENCES]),
            gaps=tuple(dict.fromkeys(verdict.gaps)),
        )
    if left_off := sorted({name for finished in every for name in finished.history.left_off}):
        result = replace(
            result, notes=(*result.notes, f"Not worked around: {', '.join(left_off)}.")
        )
    return result


def role(phase: Phase, scenario: Scenario) -> str:
    """What tells a phase from the others of its case, whose labels may be the same."""
    followers = [
        check.actual
        for check in scenario.checks
        if isinstance(check, Identical | Close) and check.expected == phase != check.actual
    ]
    if not phase.after and any(follower.after for follower in followers):
        return "the uninterrupted run"
    if followers:
        return "the run to match"
    if phase.resumes:
        return "the resumed run"
    return "the run that saved" if any(other.after == phase for other in scenario.phases) else ""


def curve(label: str, history: History, role: str = "") -> Curve:
    steps, losses = zip(*((step.number, step.loss) for step in history.steps), strict=True)
    loads = tuple(load.step for load in history.loads if load.tag)
    return Curve(label, steps, losses, tuple(history.saves), loads, role)
