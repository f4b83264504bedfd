"""The libraries' own models, under their own parallel plans, losses and checkpoints."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sameloss.common.models.published import BY_TYPE
from sameloss.common.models.tiny_config import EXPERTS
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data, Model, Optimizer, Recipe, Schedule
from sameloss.common.spec.scenario import Check, Close, MatchesReferee, Scenario
from sameloss.suite.scenarios.patterns import (
    AFTER,
    BEFORE,
    DIRECTIONS,
    resumed,
    resumes_exactly,
    source,
)

TENSOR_PARALLEL, EXPERT_PARALLEL = Layout(tp=2), Layout(dp=2, ep=2)
SHARDED = {"torch": Layout(dp=2, sharding="fsdp2"), "paddle": Layout(dp=2, sharding="stage1")}


def recipe_for(config: Mapping[str, Any], steps: int = BEFORE + AFTER) -> Recipe:
    """Train the tiny form of a published model. The referee trains it for the whole schedule."""
    schedule = Schedule(after=min(steps, Schedule.after), total=steps + 1)
    return Recipe(Model.from_config(config), Data(samples=12, batch=4), schedule=schedule)


def for_export(recipe: Recipe) -> Recipe:
    """Train by plain SGD, since an export has the weights alone."""
    schedule = replace(recipe.schedule, rate=0.3)
    return replace(recipe, optimizer=Optimizer("sgd", weight_decay=0.0), schedule=schedule)


def _layouts(framework: str, config: Mapping[str, Any]) -> dict[str, Layout]:
    layouts = {"tensor_parallel": TENSOR_PARALLEL, "sharded": SHARDED[framework]}
    if framework == "paddle":  # Transformers' pipeline returns no loss
        layouts["pipeline"] = Layout(pp=2)
    elif config.keys() & EXPERTS:  # paddleformers splits experts only through PaddleFleet
        layouts["expert_parallel"] = EXPERT_PARALLEL
    return layouts


def within(framework: str) -> Iterator[Scenario]:
    """Each claim has its own case, so that one bug of a library does not hide the other claims."""
    for family, config in BY_TYPE.items():
        recipe = recipe_for(config)
        for name, layout in _layouts(framework, config).items():
            first = source(layout, recipe)
            yield Scenario(f"{family}_{name}", (MatchesReferee(first),))
            yield Scenario(f"{family}_{name}_resumes", (resumes_exactly(layout, recipe),))
            if layout != SHARDED[framework]:
                moved = resumed(source(SHARDED[framework], recipe), layout)
                yield Scenario(f"{family}_sharded_to_{name}", _goes_on(moved))


def across() -> Iterator[Scenario]:
    for family, config in BY_TYPE.items():
        # Accumulation has its claims in `within`, and a bug of it would hide those of the export.
        recipe = for_export(recipe_for(config))
        recipe = replace(recipe, data=replace(recipe.data, micro_batch=recipe.data.batch))
        actions = (Train(BEFORE), Save(huggingface=True), Train(AFTER))
        for giver, taker in DIRECTIONS:
            first = Phase(TENSOR_PARALLEL, recipe, actions, framework=giver)
            second = Phase(Layout(), recipe, (Load(), Train(AFTER)), first, taker)
            yield Scenario(f"{family}_{giver}_to_{taker}", _goes_on(second))


def _goes_on(moved: Phase) -> tuple[Check, ...]:
    """The referee comes first, since it names a fault that the first run had before its save."""
    return MatchesReferee(moved), Close(moved, moved.chain[0])
