"""Each way to shard: it matches the referee, resumes exactly, and changes its world size."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Scenario
from sameloss.suite.backend import Backend, Sharding
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    goes_on,
    matches_and_resumes,
    resumed,
    source,
)


def suited(recipe: Recipe, sharding: Sharding) -> Recipe:
    """One flat parameter can have only one weight decay."""
    if sharding.decay_groups:
        return recipe
    return replace(recipe, optimizer=replace(recipe.optimizer, decay_vectors=True))


def scenarios(backend: Backend) -> Iterator[Scenario]:
    for name, sharding in backend.shardings.items():
        recipe = suited(DEMANDING, sharding)
        alone, piped = Layout(dp=2, sharding=name), Layout(pp=2, dp=2, sharding=name)
        saver = source(alone, recipe.without_dropout())
        yield Scenario(name, matches_and_resumes(alone, recipe))
        yield Scenario(f"{name}_to_four_ranks", goes_on(resumed(saver, replace(alone, dp=4))))
        yield Scenario(f"{name}_through_convert", goes_on(resumed(saver, portable=True)))
        if sharding.hybrid:
            saver = source(piped, recipe.without_dropout())
            yield Scenario(f"{name}_pipeline", matches_and_resumes(piped, recipe))
            yield Scenario(f"{name}_pipeline_to_two_ranks", goes_on(resumed(saver, alone)))
