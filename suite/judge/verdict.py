"""What checks find."""

from __future__ import annotations

from dataclasses import dataclass, field

from sameloss.suite.results import Difference, Gaps


@dataclass
class Verdict:
    """It holds if there is no problem. `lost` names state that did not come back, cause first."""

    problems: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    gaps: list[Gaps] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    closest: Difference | None = None

    def weigh(self, difference: Difference) -> bool:
        """Keep it if it is the nearest to a bound so far, and say whether it is within it."""
        if difference.bound and (not self.closest or difference.ratio > self.closest.ratio):
            self.closest = difference
        return difference.ratio <= 1
