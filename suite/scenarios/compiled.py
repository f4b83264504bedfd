"""Blocks under `torch.compile` or `paddle.jit.to_static`, and checkpoints to and from them."""

from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Check, Close, MatchesReferee, Scenario
from sameloss.suite.scenarios.patterns import DEMANDING, matches_and_resumes, resumed, source

COMPILED = replace(DEMANDING, compile=True)


def _switched(saver: Recipe, loader: Recipe) -> tuple[Check, ...]:
    first = source(Layout(), saver.without_dropout())
    second = replace(resumed(first), recipe=loader.without_dropout())
    return Close(second, first), MatchesReferee(second)


SCENARIOS = (
    Scenario("compiled", matches_and_resumes(Layout(), COMPILED)),
    Scenario("compiled_to_eager", _switched(COMPILED, DEMANDING)),
    Scenario("eager_to_compiled", _switched(DEMANDING, COMPILED)),
)
