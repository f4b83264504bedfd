"""Compares tensors of which either side may have replicas that differ."""

from itertools import zip_longest

from sameloss.common.arrays import Array
from sameloss.common.state.distances import distance
from sameloss.suite.check.probe.trace import Trace

Copies = list[Array | None]  # one sketch, or that of each replica if they differ


def copies(trace: Trace, moment: str, name: str) -> Copies:
    replicas = trace.replicas.get(moment, {}).get(name)
    return [each.sketch for each in replicas] if replicas else [getattr(trace, moment)[name]]


def furthest(ours: Copies, theirs: Copies) -> float:
    """Compare replica with replica if both sides have as many, and else each with the first."""
    if len(ours) != len(theirs):
        ours = ours[:1]
    return max(distance(a, b) for a, b in zip_longest(ours, theirs, fillvalue=ours[0]))
