"""A GPT-2-shaped model's logits, through a save and a change of tensor-parallel size."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Action, Convert, Evaluate, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data
from sameloss.common.spec.scenario import (
    Check,
    Close,
    Identical,
    MatchesReferee,
    ResumesFrom,
    Scenario,
)
from sameloss.suite.scenarios.patterns import REFEREED

RECIPE = replace(
    REFEREED.with_model(layers=2, hidden=128, heads=8, length=20),
    data=Data(samples=12, batch=4, micro_batch=4, irregular=True),
)
EXTRA = (("client_state.json", '{"run": "r\u00e9sum\u00e9 <1>", "best_loss": 4.25}\r\n'),)


def _saver(tp: int) -> Phase:
    """The named checkpoint is not the latest, so ignoring the name gives other weights."""
    tagged = (Train(1), Save("best", reshardable=True, extra=EXTRA), Evaluate())
    return Phase(
        Layout(tp), RECIPE, (*tagged, Train(1), Save(reshardable=True, extra=EXTRA), Evaluate())
    )


def _reloaded(saved_at: int, loaded_at: int, *loading: Action, step: int = 2) -> tuple[Check, ...]:
    saver = _saver(saved_at)
    loader = Phase(Layout(loaded_at), RECIPE, (*(loading or [Load()]), Evaluate()), after=saver)
    agrees = Identical if saved_at == loaded_at else Close
    return ResumesFrom(loader, step), agrees(loader, saver), MatchesReferee(loader)


SCENARIOS = (
    Scenario("tp1", _reloaded(1, 1)),
    Scenario("tp2", _reloaded(2, 2)),
    Scenario("tp2_to_tp1", _reloaded(2, 1)),
    Scenario("tp2_to_tp4", _reloaded(2, 4)),
    Scenario("weights_only", _reloaded(2, 2, Load(weights_only=True))),
    Scenario("named_tag", _reloaded(2, 2, Load("best"), step=1)),
    Scenario("extra_state_through_convert", _reloaded(2, 1, Convert(), Load())),
)
