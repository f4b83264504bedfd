"""Each way to shard: it matches the referee, resumes exactly, and changes its world size."""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import MatchesReferee, Scenario
from sameloss.common.spec.sizing import fit
from sameloss.suite.backend import Backend, Sharding
from sameloss.suite.scenarios.patterns import (
    DEMANDING,
    REFEREED,
    matches_and_resumes,
    moves,
    resumes_exactly,
    source,
)

# The shardings between which a checkpoint moves, in both directions.
_INTERCHANGEABLE = (("ddp", "fsdp2"), ("zero", "fsdp2"), ("stage1_v2", "stage1"))


def suited(recipe: Recipe, sharding: Sharding) -> Recipe:
    """Fit the recipe to the sharding, since one flat parameter can have only one weight decay."""
    if sharding.decay_groups:
        return recipe
    return replace(recipe, optimizer=replace(recipe.optimizer, decay_vectors=True))


def scenarios(backend: Backend) -> Iterator[Scenario]:
    for name, sharding in backend.shardings.items():
        recipe = suited(DEMANDING, sharding)
        alone = Layout(dp=sharding.ranks, sharding=name)
        yield Scenario(name, matches_and_resumes(alone, recipe))
        yield Scenario(f"{name}_through_convert", moves(recipe, alone, alone, portable=True))
        piped, in_a_pipeline = replace(alone, pp=2), "pp" in sharding.combines
        if alone.dp == 2:
            yield Scenario(f"{name}_to_four_ranks", moves(recipe, alone, replace(alone, dp=4)))
        if alone.dp == 2 and in_a_pipeline:
            yield Scenario(f"{name}_pipeline", matches_and_resumes(piped, recipe))
        if in_a_pipeline:
            two = alone if alone.dp == 2 else Layout(dp=2, sharding=backend.full_sharding)
            yield Scenario(f"{name}_pipeline_to_two_ranks", moves(fit(recipe, piped), piped, two))
    # A sum of three terms depends on their order, where one of two does not.
    three = Layout(dp=3, sharding=next(iter(backend.shardings)))
    yield Scenario("three_replicas", (resumes_exactly(three, fit(DEMANDING, three)),))
    if (name := "stage1_v2_overlap") in backend.shardings:
        # A large tied table spans both replicas' slices, and unequal stages cut it differently.
        large = source(
            Layout(pp=2, dp=2, sharding=name), REFEREED.with_model(vocabulary=601, layers=3)
        )
        yield Scenario("overlap_with_a_large_table", (MatchesReferee(large),))
    for pair in _INTERCHANGEABLE:
        for first, second in (pair, pair[::-1]) if pair[0] in backend.shardings else ():
            saver, loader = (Layout(dp=2, sharding=each) for each in (first, second))
            yield Scenario(f"{first}_to_{second}", moves(REFEREED, saver, loader))
