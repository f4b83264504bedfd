"""Each implementation of the optimizers, whichever one the device would take by default.

The judge checks which one really ran.
"""

from collections.abc import Iterator
from dataclasses import replace

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe
from sameloss.common.spec.scenario import Close, MatchesReferee, Scenario
from sameloss.suite.backend import Backend
from sameloss.suite.scenarios.optimizers import RECIPES
from sameloss.suite.scenarios.patterns import matches_and_resumes, resumed, source

# Under tensor parallelism, one optimizer has both whole and split parameters.
SPLIT = Layout(tp=2)


def _by(implementation: str, recipe: Recipe) -> Recipe:
    return replace(recipe, optimizer=replace(recipe.optimizer, implementation=implementation))


def scenarios(backend: Backend) -> Iterator[Scenario]:
    yield Scenario("loop", matches_and_resumes(SPLIT, _by("loop", RECIPES["adamw"])))
    for name, optimizers in backend.multi_tensor.items():
        adam = _by(name, RECIPES["adamw" if "adamw" in optimizers else "adam"])
        yield Scenario(name, matches_and_resumes(SPLIT, adam))
        momentum = _by(name, RECIPES["momentum"])
        yield Scenario(f"{name}_momentum", matches_and_resumes(Layout(), momentum))
        yield Scenario(f"{name}_momentum_two_replicas", matches_and_resumes(Layout(dp=2), momentum))
        # The loss scaler skips a step, which a fused kernel does by itself.
        fp16 = replace(adam, precision="fp16")
        yield Scenario(f"{name}_fp16", matches_and_resumes(SPLIT, fp16))
        saver = source(SPLIT, adam.without_dropout())
        looped = replace(resumed(saver, portable=True), recipe=_by("loop", saver.recipe))
        yield Scenario(f"{name}_to_loop", (Close(looped, saver), MatchesReferee(looped)))
