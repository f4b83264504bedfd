"""Puts facts, rules and messages together."""

from dataclasses import replace

from sameloss.suite.check.messages import agreement, said
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume import messages, rules
from sameloss.suite.check.resume.facts import Facts
from sameloss.suite.check.verdict import PASS, closest_of, verdict
from sameloss.suite.results import Result


def judge(request: Request, facts: Facts, kills: int = 0) -> Result:
    """Give the verdict on these facts. `kills` is how many kills in a save the trainer survived."""
    matched = [messages.worded(rule, found, facts) for rule, found in rules.apply(request, facts)]
    gaps = tuple(
        each.bound.gaps(f"{each.run.label} against the uninterrupted run", each.pairs)
        for each in facts.resumes
        if each.pairs
    )
    notes = [said(facts.bound.origin)] if facts.bound.origin else []
    notes += [line for each in matched if each.status == PASS for line in each.message.split("\n")]
    deciding = [each for each in matched if each.status != PASS] or [
        verdict(PASS, agreement(gaps), *messages.covered(facts, kills, request.thorough))
    ]
    rows = tuple(row for each in deciding for row in each.differences)
    return replace(
        deciding[0], notes=tuple(notes), differences=rows, gaps=gaps, closest=closest_of(gaps)
    )
