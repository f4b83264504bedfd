"""Save in one layout and go on in another, by the framework's own checkpoint and by ours."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.scenario import Scenario
from sameloss.common.spec.sizing import fit
from sameloss.suite.scenarios.patterns import REFEREED, by_both_routes, source

_PAIRED = ("2_1_1", "1_2_1", "1_1_2")
PAIRS = (
    ("1_1_1", "1_1_1"),
    *((layout, "1_1_1") for layout in _PAIRED),
    *(("1_1_1", layout) for layout in _PAIRED),
    *((first, second) for first in _PAIRED for second in _PAIRED),
    ("2_2_2", "1_1_1"),
    ("2_2_2", "2_2_2"),
    ("1_1_1", "2_2_2"),
    ("1_1_8", "2_2_2"),
)
# Sizes that divide nothing, and so many ranks that their files sort wrongly as text.
ODD_PAIRS = (("1_3_1", "4_1_1"), ("1_1_12", "1_3_1"), ("3_1_1", "1_2_3"), ("11_1_1", "1_1_1"))


def _pair(first: str, second: str) -> Scenario:
    layouts = Layout.parse(first), Layout.parse(second)
    saver = source(layouts[0], fit(REFEREED, *layouts))
    tier = "quick" if (first, second) == ("1_2_1", "2_1_1") else "full"
    return Scenario(f"{first}_to_{second}", by_both_routes(saver, layouts[1]), tier)


SCENARIOS = tuple(_pair(*pair) for pair in PAIRS)
ODD = tuple(_pair(*pair) for pair in ODD_PAIRS)
