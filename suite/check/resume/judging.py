"""Puts facts, rules and messages together."""

from sameloss.suite.check.messages import agreement, said
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume import messages, rules
from sameloss.suite.check.resume.facts import Facts
from sameloss.suite.check.verdict import Outcome, Verdict, closest_of


def judge(request: Request, facts: Facts, kills: int = 0) -> Verdict:
    """Give the verdict on these facts. `kills` is how many kills in a save the trainer survived."""
    matched = [
        (rule, messages.worded(rule, found, facts)) for rule, found in rules.apply(request, facts)
    ]
    gaps = [
        facts.bound.gaps(f"{resume.run.label} against the uninterrupted run", pairs)
        for resume, pairs in zip(facts.resumes, facts.pairs, strict=True)
        if pairs
    ]
    notes = [said(facts.bound.origin)] if facts.bound.origin else []
    notes += [line for rule, text in matched if rule.outcome is Outcome.PASS for line in text.lines]
    deciding: list[tuple[Outcome, messages.Worded]] = [
        (rule.outcome, text) for rule, text in matched if rule.outcome is not Outcome.PASS
    ]
    if deciding:
        outcome, (lines, lost, _) = deciding[0]
    else:
        outcome, lost = Outcome.PASS, []
        lines = [agreement(gaps), *messages.covered(facts, kills, request.thorough)]
    rows = [row for _, text in deciding for row in text.rows]
    return Verdict(outcome, lines, list(map(str, lost)), notes, rows, gaps, closest_of(gaps))
