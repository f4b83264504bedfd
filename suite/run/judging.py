"""A case's result, from how its phases ended and what they recorded."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sameloss.common.recording.history import History
from sameloss.common.spec.phase import Phase
from sameloss.common.spec.scenario import Case, Close, Identical, Scenario
from sameloss.suite.backend import backend_for, libraries
from sameloss.suite.judge.checks import judge
from sameloss.suite.launch.pool import PhaseResult
from sameloss.suite.results import Curve, Result

MAX_DIFFERENCES = 200


def result_of(
    case: Case, runs: Sequence[PhaseResult], twins: Sequence[PhaseResult], device: str
) -> Result:
    every = [*runs, *twins]
    transports = {each.history.facts.get("transport", "") for each in every}
    result = Result.of(
        case,
        "pass",
        seconds=round(math.fsum(each.seconds for each in every), 2),
        device=device,
        transport=", ".join(sorted(transports - {""})),
        curves=tuple(
            Curve.of(each.phase.label, each.history, role(each.phase, case.scenario))
            for each in runs
            if each.history.steps
        ),
        repeat=case.repeat,
        workarounds=tuple(sorted({name for each in every for name in each.history.workarounds})),
        unproven=tuple(sorted({what for each in every for what in each.history.unproven})),
    )
    unplanned = (each for each in every if not each.as_planned)
    if failed := min(unplanned, key=lambda each: each.outcome.status == "skip", default=None):
        status, message = failed.outcome
        if status == "done":
            status, message = "fail", "It ran to its end, although it should have been stopped."
        if status != "skip":
            message = f"Phase {every.index(failed) + 1} ({failed.phase.label}): {message}"
        result = replace(result, status=status, message=message)
    else:
        histories: dict[Phase, History] = {each.phase: each.history for each in runs}
        for twin in twins:
            histories[twin.phase] = replace(histories[twin.phase], twin=twin.history)
        verdict = judge(case.scenario, histories, classes_asked_for)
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
    if left_off := sorted({name for each in every for name in each.history.left_off}):
        result = replace(
            result, notes=(*result.notes, f"Not worked around: {', '.join(left_off)}.")
        )
    return result


def classes_asked_for(phase: Phase) -> dict[str, str]:
    if phase.recipe.model.config:
        return {libraries.SPLIT: libraries.split_asked_for(phase.layout)}
    return backend_for(phase.framework).classes_asked_for(phase.layout)


def role(phase: Phase, scenario: Scenario) -> str:
    """Name a phase's part in its case, since several phases may have the same label."""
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
