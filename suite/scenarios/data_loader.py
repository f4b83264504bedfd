"""Each framework's own data loader, with worker processes, must go on where it was saved.

The order of the samples is the framework's own, so the referee cannot follow these runs. Two runs
could also agree on a wrong order, such as the same one in each epoch, so a `Call` checks that.
"""

import json
from dataclasses import replace

from sameloss.common.recording.journal import read_history
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Call, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data, Recipe
from sameloss.common.spec.scenario import Check, Holds, Identical, Scenario
from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect
from sameloss.suite.scenarios.patterns import DEMANDING

RECIPE = replace(DEMANDING, data=Data(workers=2))
EPOCH = RECIPE.data.samples // RECIPE.data.batch
# The save in mid-epoch is in the second one, so that the epoch's number must come back too.
MID_EPOCH, STEPS = EPOCH + 1, 2 * EPOCH + 1
BATCHES = "checkpoints/batches.json"  # the next phase inherits this folder


def check_epochs(context: RankContext) -> None:
    """Require that each epoch has every sample once, in a new order. Keep the batches on disk."""
    batches = _batches(context)
    epochs = [
        [sample for step in range(first, first + EPOCH) for sample in batches[str(step)]]
        for first in (1, EPOCH + 1)
    ]
    for epoch in epochs:
        expect("The samples of an epoch", sorted(epoch), list(range(RECIPE.data.samples)))
    expect("Whether two epochs have the same order", epochs[0] == epochs[1], False)
    if context.rank == 0:
        (context.folder / BATCHES).write_text(json.dumps(batches))


def check_same_batches(context: RankContext) -> None:
    """Require the earlier phase's samples in each step, whichever replica got them."""
    earlier = json.loads((context.folder / BATCHES).read_text())
    for step, samples in _batches(context).items():
        expect(f"The samples of step {step}", sorted(samples), sorted(earlier[step]))


def _batches(context: RankContext) -> dict[str, list[int]]:
    """The samples of all replicas, by step. Rank 0 reads the journals while no rank writes."""
    context.meet("trained")
    if context.rank == 0:
        steps = read_history(context.folder, context.layout).steps
        context.publish("batches", json.dumps({step.number: step.samples for step in steps}))
    batches: dict[str, list[int]] = json.loads(context.receive("batches"))
    return batches


def _saver(layout: Layout, recipe: Recipe = RECIPE) -> Phase:
    """A phase that saves at an epoch's end and in mid-epoch, so that scenarios can share it."""
    save = Save(reshardable=True)
    actions = (Train(EPOCH), save, Train(MID_EPOCH - EPOCH), save, Train(STEPS - MID_EPOCH))
    return Phase(layout, recipe, (*actions, Call(f"{__name__}:check_epochs")))


def _resumes(first: Phase, step: int) -> tuple[Check, ...]:
    last = Phase(first.layout, RECIPE, (Load(f"step-{step}"), Train(STEPS - step)), first)
    return (Identical(last, Phase(first.layout, RECIPE, (Train(STEPS),))),)


def _twice() -> tuple[Check, ...]:
    actions = (Load(f"step-{MID_EPOCH}"), Train(1), Save())
    return _resumes(Phase(Layout(), RECIPE, actions, _saver(Layout())), MID_EPOCH + 1)


def _fewer_replicas() -> tuple[Check, ...]:
    first = _saver(Layout(dp=2), RECIPE.without_dropout())
    actions = (Load(), Train(STEPS - MID_EPOCH), Call(f"{__name__}:check_same_batches"))
    return (Holds(Phase(Layout(), first.recipe, actions, first)),)


SCENARIOS = (
    Scenario("mid_epoch", _resumes(_saver(Layout()), MID_EPOCH)),
    Scenario("epoch_end", _resumes(_saver(Layout()), EPOCH)),
    Scenario("twice", _twice()),
    Scenario("two_replicas", _resumes(_saver(Layout(dp=2)), MID_EPOCH)),
    Scenario("pipeline", _resumes(_saver(Layout(pp=2)), MID_EPOCH)),
    Scenario("fewer_replicas", _fewer_replicas()),
)
