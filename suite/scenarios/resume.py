"""A resumed run, with dropout on, must match a run that never saves, bit for bit.

A resume that changes the recipe has no such run, and is compared with the referee.
"""

from dataclasses import replace
from typing import Any

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Action, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data, Optimizer, Recipe, Schedule
from sameloss.common.spec.scenario import Check, Identical, Scenario
from sameloss.suite.scenarios.patterns import DEMANDING, REFEREED, source, under

STEPS = 8  # an epoch has three steps
TWO_STAGES, FOUR_STAGES = Layout(pp=2), Layout(pp=4)


def uninterrupted(layout: Layout = TWO_STAGES, recipe: Recipe = DEMANDING) -> Phase:
    return Phase(layout, recipe, (Train(STEPS),))


def _interrupted(
    *stops: int, layout: Layout = TWO_STAGES, recipe: Recipe = DEMANDING
) -> tuple[Identical]:
    phase, done = None, 0
    for stop in (*stops, STEPS):
        actions: list[Action] = [Load()] if phase else []
        actions += [Train(stop - done)] if stop > done else []
        actions += [Save()] if stop < STEPS else []
        phase, done = Phase(layout, recipe, tuple(actions), after=phase), stop
    assert phase
    return (Identical(phase, uninterrupted(layout, recipe)),)


def _saving(*actions: Action) -> tuple[Identical]:
    return (Identical(Phase(TWO_STAGES, DEMANDING, actions), uninterrupted()),)


def _changed(**changes: Any) -> tuple[Check, ...]:
    return under(replace(REFEREED, **changes), source(TWO_STAGES, REFEREED))


SCENARIOS = (
    Scenario("before_first_step", _interrupted(0), "quick"),
    Scenario("mid_epoch", _interrupted(4), "quick"),
    Scenario("epoch_end", _interrupted(3), "quick"),
    Scenario("twice", _interrupted(1, 5), "quick"),
    Scenario(
        "four_stages",
        _interrupted(4, layout=FOUR_STAGES, recipe=DEMANDING.with_model(layers=4)),
        "quick",
    ),
    Scenario("uneven_stages", _interrupted(4, recipe=DEMANDING.with_model(layers=3)), "quick"),
    Scenario(
        "uneven_four_stages",
        _interrupted(4, layout=FOUR_STAGES, recipe=DEMANDING.with_model(layers=6)),
    ),
    Scenario("one_process", _interrupted(4, layout=Layout())),
    Scenario("all_three_parallelisms", _interrupted(4, layout=Layout(2, 2, 2))),
    Scenario(
        "saving_changes_nothing",
        _saving(Save(), Train(3), Save(), Train(1), Save(), Train(4)),
        "quick",
    ),
    Scenario("live_objects", _saving(Train(4), Save(), Train(3), Load(), Train(4))),
    Scenario("new_learning_rate", _changed(schedule=Schedule("step", rate=1e-3, after=1))),
    Scenario("new_batch_size", _changed(data=Data(batch=12))),
    Scenario(
        "new_optimizer_settings",
        _changed(optimizer=Optimizer(betas=(0.8, 0.99), weight_decay=0.3), clip=0.5),
    ),
)
