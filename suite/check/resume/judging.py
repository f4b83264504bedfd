"""Puts facts, rules and messages together."""

from collections.abc import Sequence
from dataclasses import replace

from sameloss.suite.check.request import Request
from sameloss.suite.check.resume import coverage, messages, rules
from sameloss.suite.check.resume.facts import Facts
from sameloss.suite.check.verdict import PASS, closest_of, verdict
from sameloss.suite.results import Result


def judge(request: Request, chain: Sequence[Facts], kills: int = 0) -> Result:
    """Give the verdict on some resumes. The trainer has survived `kills` kills in a save."""
    matched = [
        messages.worded(rule, found, facts)
        for facts in chain
        for rule, found in rules.apply(request, facts)
    ]
    resumes = [facts.resume for facts in chain if facts.resume]
    gaps = tuple(
        each.bound.gaps(f"{each.run.label} against {each.reference.label}", compared)
        for each in resumes
        if (compared := [pair for pair in each.pairs if pair[0].number <= each.bound.last])
    )
    notes = [line for each in resumes for line in coverage.limits(each)]
    notes += [line for each in matched if each.status == PASS for line in each.message.split("\n")]
    deciding = [each for each in matched if each.status != PASS] or [
        verdict(PASS, *coverage.covered(chain, gaps, kills, request.thorough))
    ]
    rows = tuple(row for each in deciding for row in each.differences)
    return replace(
        deciding[0],
        notes=tuple(dict.fromkeys(notes)),
        differences=rows,
        gaps=gaps,
        closest=closest_of(gaps),
    )
