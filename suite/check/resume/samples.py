"""Measures how far two runs are apart in one step, on a few values of each tensor."""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sameloss.common.state.distances import relative_distance
from sameloss.common.state.keys import Key, Role
from sameloss.suite.check.probe.log import Sampled
from sameloss.suite.check.recording import Ranks, Recording
from sameloss.suite.check.resume import wholes


class Distances(NamedTuple):
    """Each is a share of the values' size, or None if the two runs have no value in common."""

    gradients: float | None
    weights: float | None  # after the update
    median: float | None  # of the weights' own gaps

    def __str__(self) -> str:
        named = (("its gradients", self.gradients), ("the weights after it", self.weights))
        return " and ".join(f"{what} by {gap:.2g} of their size" for what, gap in named if gap)


def distances(
    runs: tuple[Recording, Recording], number: int, placed: Collection[Key] | None = None
) -> Distances:
    """Measure a step. In two layouts, only the `placed` parameters can be compared."""
    gradients = values(Role.GRADIENT, [run.entries.get(number, {}) for run in runs], placed)
    # Samples are taken as an update begins, so the next step has this one's weights.
    weights = values(Role.PARAMETER, [run.entries.get(number + 1, {}) for run in runs], placed)
    gaps = [abs(a - b) / (abs(b) or 1) for a, b in zip(*weights, strict=True)]
    return Distances(
        relative_distance(*gradients) if gradients[0] else None,
        relative_distance(*weights) if gaps else None,
        statistics.median(gaps) if gaps else None,
    )


def _of(ranks: Ranks, role: Role, placed: Collection[Key] | None) -> Sampled:
    if placed is None:
        tables = ((rank, entry.sampled.items()) for rank, entry in ranks.items())
        return {k._replace(rank=r): v for r, table in tables for k, v in table if k.role is role}
    return {
        key: values
        for key, values in wholes.sampled(ranks).items()
        if key.role is role and key._replace(role=Role.PARAMETER) in placed
    }


def values(
    role: Role, steps: Sequence[Ranks], placed: Collection[Key] | None = None
) -> tuple[list[float], list[float]]:
    """List the sampled gradients or weights that two steps have in common."""
    ours, theirs = (_of(ranks, role, placed) for ranks in steps)
    places = [(key, at) for key in theirs for at in theirs[key] if at in ours.get(key, ())]
    actual, expected = ([side[key][at] for key, at in places] for side in (ours, theirs))
    alone = (values for key, values in (ours | theirs).items() if (key in ours) != (key in theirs))
    # A parameter that learns in one run only is no rounding, however small it is.
    if places and role is Role.GRADIENT and any(any(each.values()) for each in alone):
        return [*actual, math.inf], [*expected, 0.0]
    return actual, expected
