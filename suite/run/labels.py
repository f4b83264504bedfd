"""How other test runners select cases: as pytest's markers, or as ctest's labels."""

from sameloss.common.spec.scenario import TIERS, Case
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.results import BOTH

MEANINGS = {
    **{tier: f"a case that `sameloss run --tier {tier}` runs" for tier in TIERS},
    **{name: f"a case that `sameloss run --framework {name}` runs" for name in FRAMEWORKS},
    BOTH: "a case that needs both frameworks",
}
RANKS = "the number of ranks in a case's largest phase"


def labels_of(case: Case) -> list[str]:
    """The tiers that the case is in, and then its framework."""
    framework = next((name for name in FRAMEWORKS if case.is_in(None, name)), BOTH)
    return [*(tier for tier in TIERS if case.is_in(tier, None)), framework]


def ranks_of(case: Case) -> int:
    return max(phase.layout.world for phase in case.scenario.phases)
