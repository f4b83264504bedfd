"""What a check finds, and what it decides."""

from collections.abc import Iterable
from typing import Any

from sameloss.suite.results import Difference, Gaps, Result

PASS, FAIL, CANNOT_TELL = "pass", "fail", "skip"  # as `results.json` has them


class Finding:
    """A fact about whole runs. Its name picks its rule and its message, which takes its values."""

    def __init__(self, name: str, /, **values: Any) -> None:
        self.name, self.values = name, values


def verdict(status: str, *lines: str, **fields: Any) -> Result:
    """Make the result of a check from the lines of its message. It gets its id at the end."""
    return Result("", status, message="\n".join(lines), **fields)


def closest_of(gaps: Iterable[Gaps]) -> Difference | None:
    """Find the loss that is nearest to its bound, among those that have one."""
    rows = (row for each in gaps for row in zip(each.steps, each.gaps, each.bounds, strict=True))
    bounded = [Difference("loss", *row) for row in rows if row[2]]
    return max(bounded, key=lambda each: each.ratio, default=None)
