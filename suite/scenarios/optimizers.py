"""Each optimizer matches the referee and resumes."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Optimizer, Schedule
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    by_both_routes,
    matches_and_resumes,
    moves,
    source,
)

RECIPES = {
    "momentum": replace(
        DEMANDING, optimizer=Optimizer("sgd", momentum=0.9), schedule=Schedule(rate=0.1)
    ),
    "adam": replace(DEMANDING, optimizer=Optimizer("adam")),
    "adamw": DEMANDING,
    "lamb": replace(DEMANDING, optimizer=Optimizer("lamb")),
    "muon": replace(DEMANDING, optimizer=Optimizer("muon")),
}

SCENARIOS = (
    *(
        Scenario(name, matches_and_resumes(Layout(pp=2), recipe))
        for name, recipe in RECIPES.items()
    ),
    Scenario("momentum_through_convert", moves(RECIPES["momentum"], Layout(pp=2), Layout(), True)),
    # LAMB's trust ratio needs the norms of whole tensors, which no rank has here.
    Scenario("lamb_tp2_to_tp4", moves(RECIPES["lamb"], Layout(tp=2), Layout(tp=4))),
    # So does Muon's orthogonalisation.
    Scenario("muon_two_replicas", matches_and_resumes(Layout(dp=2), RECIPES["muon"])),
    Scenario("muon_tensor_parallel", matches_and_resumes(Layout(tp=2), RECIPES["muon"])),
    Scenario(
        "muon_reshard",
        by_both_routes(source(Layout(dp=2), RECIPES["muon"].without_dropout()), Layout(pp=2)),
    ),
)
