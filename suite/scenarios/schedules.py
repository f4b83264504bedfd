"""Every pipeline schedule of a framework. The judge checks which class really ran."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Data, Recipe
from sameloss.common.spec.scenario import MatchesReferee, Scenario
from sameloss.suite.backend import Backend
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    matches_and_resumes,
    moves,
    source,
)


def _smallest(backend: Backend, name: str) -> tuple[Layout, Recipe]:
    schedule = backend.schedules[name]
    layout = Layout(pp=schedule.stages, schedule=name)
    batch = 2 * schedule.stages * (2 if schedule.stages == 2 else schedule.micro_batches_per_stage)
    recipe = DEMANDING.with_model(layers=schedule.stages * schedule.chunks)
    return layout, replace(recipe, data=Data(samples=3 * batch, batch=batch))


def scenarios(backend: Backend) -> Iterator[Scenario]:
    for name in backend.schedules:
        yield Scenario(name, matches_and_resumes(*_smallest(backend, name)))
    layout, recipe = _smallest(backend, "interleaved")
    yield Scenario("interleaved_to_plain", moves(recipe, layout, Layout(pp=layout.pp)))
    # Here FSDP2 meets a backward pass that is split in two.
    for name in backend.schedules.keys() & {"interleaved_zero_bubble"}:
        layout, recipe = _smallest(backend, name)
        replicas = source(replace(layout, dp=2), recipe.without_dropout())
        yield Scenario(f"{name}_two_replicas", (MatchesReferee(replicas),))
