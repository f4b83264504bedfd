"""Through two conversions and a smaller layout, and back to where it began: bit for bit."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Convert, Evaluate, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Optimizer, Recipe, Schedule
from sameloss.common.spec.scenario import Check, Identical, MatchesReferee, Scenario
from sameloss.suite.scenarios.patterns import REFEREED

RECIPE = replace(
    REFEREED,
    optimizer=Optimizer("adam", betas=(0.9, 0.95), weight_decay=0.1),
    schedule=Schedule("cosine", after=5, total=24),
    clip=1.0,
)


def round_trip(recipe: Recipe) -> tuple[Check, ...]:
    wide, narrow = Layout(2, 2, 2), Layout(2, 2, 1)
    first = Phase(wide, recipe, (Train(10), Save(), Train(10), Evaluate()))
    second = Phase(narrow, recipe, (Convert(), Load(), Save("again")), after=first)
    third = Phase(wide, recipe, (Convert(), Load(), Train(10), Evaluate()), after=second)
    return Identical(third, first), MatchesReferee(third)


SCENARIOS = tuple(
    Scenario(family, round_trip(RECIPE.with_model(family=family))) for family in ("gpt", "bloom")
)
