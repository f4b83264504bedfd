"""The outcome of a scenario's checks."""

from dataclasses import dataclass, field

from sameloss.suite.results import Difference, Gaps


@dataclass
class Verdict:
    """What the checks found. The case passes if there are no `problems`."""

    problems: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # the kinds of state not restored, cause first
    differences: list[Difference] = field(default_factory=list)
    gaps: list[Gaps] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    closest: Difference | None = None  # the gap that is largest relative to its bound

    def weigh(self, difference: Difference) -> bool:
        """Return whether the difference is within its bound, and update `closest`."""
        if difference.bound and (not self.closest or difference.ratio > self.closest.ratio):
            self.closest = difference
        return difference.ratio <= 1
