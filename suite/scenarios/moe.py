"""A mixture of experts, with the experts split over data-parallel ranks."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Evaluate, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Check, Close, MatchesReferee, Scenario
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    both_ways,
    by_both_routes,
    matches_and_resumes,
    moves,
    source,
)

MOE = DEMANDING.with_model(family="moe", queries_per_key=2)
REFEREED = MOE.without_dropout()
TWO, FOUR = Layout(dp=2, ep=2), Layout(dp=4, ep=4)

_LAYOUTS = {
    "one_process": "1_1_1",
    "every_rank_has_all_experts": "1_1_2",
    "dropout": "1_1_2_ep2",
    "sharded_experts": "1_1_4_ep2",
    "pipeline": "1_2_2_ep2",
    "tensor_parallel": "2_1_2_ep2",
    "sequence_parallel": "2_1_2_ep2_sp",
    "context_parallel": "1_1_2_ep2_cp2",
}
_PAIRS = (("1_1_2_ep2", "1_1_4_ep4"), ("1_1_4_ep2", "1_1_1"), ("1_2_2_ep2", "2_1_2_ep2"))


def _evaluated(recipe: Recipe) -> tuple[Check, ...]:
    first = Phase(TWO, recipe, (Train(2), Evaluate(), Save(reshardable=True), Train(3)))
    second = Phase(Layout(), recipe, (Load(), Evaluate(), Train(3)), first)
    return MatchesReferee(second), Close(second, first)


SCENARIOS = (
    Scenario("expert_parallel", moves(MOE, TWO, TWO), "quick"),
    *(
        Scenario(name, matches_and_resumes(Layout.parse(layout), MOE))
        for name, layout in _LAYOUTS.items()
    ),
    *(
        Scenario(
            f"{first}_to_{second}",
            by_both_routes(source(Layout.parse(first), REFEREED), Layout.parse(second)),
        )
        for first, second in _PAIRS
    ),
    Scenario("recompute", matches_and_resumes(TWO, replace(MOE, recompute=True))),
    Scenario("bf16", matches_and_resumes(TWO, replace(MOE, precision="bf16"))),
    Scenario("fp16", matches_and_resumes(TWO, replace(MOE, precision="fp16"))),
    # The last rank's only expert gets no token before the save, and gets some after it.
    Scenario("idle_expert", by_both_routes(source(FOUR, REFEREED.with_model(router="idle")), TWO)),
    Scenario("near_ties", _evaluated(REFEREED.with_model(router="tied"))),
)

ACROSS = tuple(both_ways("1_1_2_ep2", "1_1_4_ep4", REFEREED))
