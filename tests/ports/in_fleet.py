"""Runs in the ranks of a real Paddle job."""

from pathlib import Path

import sameloss
from sameloss.suite.backend import backend_for

RECIPE = sameloss.Recipe(optimizer=sameloss.Optimizer(decay_vectors=True))


def save_is_refused(context, message):
    trainer = backend_for("paddle").trainer_module().build(context, RECIPE, 0)
    try:
        sameloss.save_portable(Path(context.folder, "portable"), trainer.model, trainer.optimizer)
    except ValueError as error:
        assert message in str(error), error
    else:
        raise AssertionError("a part of the state was saved as if it were the whole")
