"""The classic test: warm up, save, train, load, and train the same steps again."""

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data, Model, Optimizer, Recipe, Schedule
from sameloss.common.spec.scenario import Identical, MatchesReferee, Scenario

CLASSIC = Recipe(
    Model(vocabulary=128, length=8, dropout=0.0),
    Data(batch=8, micro_batch=2),
    Optimizer("sgd", weight_decay=0.0),
    Schedule("piecewise", rate=0.001, after=2, factor=2.0),
    clip=None,
    seed=1024,
)
TWO_STAGES = Layout(pp=2)

_live = Phase(TWO_STAGES, CLASSIC, (Train(2), Save(), Train(5), Load(), Train(5)))
_first = Phase(TWO_STAGES, CLASSIC, (Train(2), Save(), Train(5)))
_second = Phase(TWO_STAGES, CLASSIC, (Load(), Train(5)), after=_first)

SCENARIOS = (
    Scenario("live_objects", (Identical(_live, _live), MatchesReferee(_live)), "quick"),
    Scenario("new_processes", (Identical(_second, _first), MatchesReferee(_second)), "quick"),
)
