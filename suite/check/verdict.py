"""What a check finds, and what it decides."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from sameloss.suite.results import Difference, Gaps


class Outcome(Enum):
    """How a check ends. The values are statuses of `results.json`."""

    PASS = "pass"
    FAIL = "fail"
    CANNOT_TELL = "skip"


class Finding:
    """A fact about whole runs. Its name picks its rule and its message, which takes its values."""

    def __init__(self, name: str, /, **values: Any) -> None:
        self.name, self.values = name, values


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    lines: list[str]
    lost: list[str] = field(default_factory=list)  # the kinds of state not restored, cause first
    notes: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)  # the state that differs
    gaps: list[Gaps] = field(default_factory=list)
    closest: Difference | None = None  # the gap that is largest relative to its bound
    layers: list[Difference] = field(default_factory=list)  # of a port, in the order of a step


def closest_of(gaps: list[Gaps]) -> Difference | None:
    """Find the loss that is nearest to its bound, among those that have one."""
    rows = (row for each in gaps for row in zip(each.steps, each.gaps, each.bounds, strict=True))
    bounded = [Difference("loss", *row) for row in rows if row[2]]
    return max(bounded, key=lambda each: each.ratio, default=None)
