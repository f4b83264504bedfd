"""Each framework's own data loader, with worker processes, must go on where it was saved.

The order of the samples is the framework's own, so the referee cannot follow these runs. Two runs
could also agree on a wrong order, such as the same one in each epoch, so a `Call` checks that.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch, Sampler
from sameloss.common.errors import require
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


class Samples:
    """The recipe's training samples, as a data set. Each one tells which process fetched it."""

    def __init__(self, recipe: Recipe) -> None:
        self._data, self._training = recipe.data, Sampler(recipe).training
        require(
            self._data.samples % self._data.batch == 0,
            "with Data.workers, the batch must divide the samples: no batch spans two epochs",
        )

    def __len__(self) -> int:
        return self._data.samples

    def __getitem__(self, index: int) -> dict[str, Array]:
        columns = vars(self._training).items()
        sample = {name: values[index] for name, values in columns if values is not None}
        return sample | {"process": np.array(os.getpid())}

    def position(self, manifest: Manifest) -> tuple[int, int]:
        """The epoch in which a checkpoint was saved, and how many of its batches were done."""
        epoch, done = divmod(manifest.consumed_samples, self._data.samples)
        require(
            done % self._data.batch == 0,
            f"a loader skips whole batches, and {self._data.batch} does not divide {done} samples",
        )
        return epoch, done // self._data.batch


def collate(samples: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def delivered(columns: dict[str, Array]) -> Batch:
    """Make a batch of what a loader delivered, which must have come from a worker process."""
    if os.getpid() in columns.pop("process"):
        raise RuntimeError("the rank fetched its batch itself, and no worker of the loader did")
    return Batch(**columns)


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
    context.publish(f"trained-{context.rank}", "")
    if context.rank == 0:
        for rank in range(context.layout.world):
            context.receive(f"trained-{rank}")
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
