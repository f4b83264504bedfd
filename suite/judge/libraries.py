"""Judging a library's model, by what its `Publish` phase recorded."""

from collections.abc import Mapping

from sameloss.common.arrays import Tensors
from sameloss.common.errors import require
from sameloss.common.recording.history import History
from sameloss.common.referee.bounds import Referee
from sameloss.common.referee.library import LOSS, PRECISIONS, START, WITHOUT, LibraryTraining
from sameloss.common.spec.phase import Phase
from sameloss.common.spec.recipe import Recipe


def referee_from(recipe: Recipe, published: History) -> Referee:
    """Replay the recorded gradients into a referee."""

    def replayed(precision: str) -> LibraryTraining:
        steps = [snapshot.tensors for snapshot in published.at(precision)]

        def backward(*_: object) -> Tensors:
            require(steps, "a library's model is refereed only up to step Schedule.total")
            return steps.pop(0)

        start = published.at(START)[0].tensors
        return LibraryTraining(recipe, precision, start, set(steps[0]), backward)

    exact, working = map(replayed, PRECISIONS)
    return Referee(recipe, trainings=(exact, working))


def ignored_setting(phase: Phase, histories: Mapping[Phase, History]) -> str:
    """Name the setting without which Transformers gives this run's wrong first loss, if any."""
    if not (phase.publisher and histories[phase].steps) or phase.resumes:
        return ""
    published, loss = histories[phase.publisher], histories[phase].steps[0].loss
    right, bound = referee_from(phase.recipe, published).truth(1).loss
    matching = [
        f"`{snapshot.tag}`"
        for snapshot in published.at(WITHOUT)
        if abs(snapshot.tensors[LOSS] - loss) <= bound < abs(right - loss) / 2
    ]
    said = "\nTransformers gives that loss without {}, so this run ignores the setting."
    return said.format(" or ".join(matching)) if matching else ""
