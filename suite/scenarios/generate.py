"""Greedy generation from a sharded model, with unequal prompts and one rank that ends early."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Generate, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data
from sameloss.common.spec.scenario import Close, MatchesReferee, Scenario
from sameloss.suite.backend import Backend
from sameloss.suite.scenarios.patterns import REFEREED
from sameloss.suite.scenarios.sharded import suited

RECIPE = replace(REFEREED.with_model(length=30), data=Data(samples=12, batch=4))


def scenarios(backend: Backend) -> Iterator[Scenario]:
    setups = {
        name: (Layout(dp=sharding.ranks, sharding=name), suited(RECIPE, sharding))
        for name, sharding in backend.shardings.items()
    }
    for name, (layout, recipe) in {**setups, "tensor_parallel": (Layout(tp=2), RECIPE)}.items():
        unsharded = Phase(Layout(), recipe, (Train(2), Generate()))
        first = Phase(layout, recipe, (Train(2), Generate(), Save()))
        second = Phase(layout, recipe, (Load(), Generate()), after=first)
        yield Scenario(name, (MatchesReferee(second), Close(second, unsharded)))
