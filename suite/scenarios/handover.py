"""Save in one framework and resume in the other, through the portable checkpoint."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Convert, Load, Phase, Save
from sameloss.common.spec.scenario import Identical, Scenario
from sameloss.suite.scenarios.patterns import (
    DIRECTIONS,
    REFEREED,
    both_ways,
    goes_on,
    handed_over,
    resumed,
    source,
)

_PAIRS = (("1_1_1", "1_1_1"), ("1_2_1", "2_1_1"), ("2_2_1", "1_2_2"))
_QWEN2 = REFEREED.with_model(family="qwen2", queries_per_key=2)


def _there_and_back(home: str, away: str) -> Scenario:
    """Convert to the other framework and back. Nothing trains there, so no bit may change."""
    first = source(Layout(2, 2, 1), REFEREED, home)
    visit = Phase(Layout(1, 2, 2), REFEREED, (Convert(), Load(), Save("away")), first, away)
    back = resumed(visit, first.layout, True, home)
    return Scenario(f"{home}_to_{away}_and_back", (Identical(back, first),))


SCENARIOS = (
    *(
        Scenario(
            f"{giver}_{first}_to_{taker}_{second}",
            goes_on(handed_over(giver, first, taker, second, REFEREED)),
            "quick" if first == "1_1_1" else "full",
        )
        for giver, taker in DIRECTIONS
        for first, second in _PAIRS
    ),
    *both_ways("2_1_1", "1_2_1", _QWEN2, "qwen2_"),
    *(_there_and_back(*direction) for direction in DIRECTIONS),
)
