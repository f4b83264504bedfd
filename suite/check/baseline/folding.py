"""Folds sketches into the few sums that a baseline keeps of each tensor.

Each sum has all of the sketch, with fixed random signs. So the distance between two sets of sums
is that between their tensors, with a standard error of an eighth.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.sketches import WIDTH
from sameloss.suite.check.baseline.contents import SUMS
from sameloss.suite.check.probe.trace import MOMENTS, Replica, Trace

STORED = "<f4"


def packed(sketch: Array) -> bytes:
    """Fold a sketch, and round its sums as the file does."""
    with np.errstate(all="ignore"):
        sums = np.einsum("i,ij", sketch, _signs()[: len(sketch)]) / math.sqrt(SUMS)
        return bytes(sums.astype(STORED).tobytes())


def unpacked(sums: bytes) -> Array:
    with np.errstate(all="ignore"):
        return np.frombuffer(sums, STORED).astype(np.float64)


def fold(sketch: Array) -> Array:
    """Turn a sketch into what a baseline would give back for it."""
    return unpacked(packed(sketch))


def folded(trace: Trace) -> Trace:
    """Fold the sketches of its tensors. Its activations keep the columns of each rank."""
    replicas = {
        moment: {n: [Replica(r.ranks, fold(r.sketch)) for r in own] for n, own in tensors.items()}
        for moment, tensors in trace.replicas.items()
    }
    result = replace(trace, replicas=replicas)
    for moment in MOMENTS:
        sketches = getattr(trace, moment).items()
        setattr(result, moment, {n: None if each is None else fold(each) for n, each in sketches})
    return result


@functools.cache
def _signs() -> Array:
    return np.random.RandomState(1).choice((-1.0, 1.0), (WIDTH, SUMS))
