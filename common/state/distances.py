"""How far apart two tensors are, or their sketches or samples.

Equal infinities, as in a mask, have no gap. Nor has a NaN in the same place on both sides. Where
only one side is a number, the two are infinitely far apart.
"""

import math
from collections.abc import Sequence

import numpy as np

from sameloss.common.arrays import Array

MULTIPLE = 16  # a bound is this many times the distance that rounding makes


def unequal(ours: Array | float, theirs: Array | float) -> Array:
    """Mark the elements that differ."""
    return np.asarray((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))


def size(values: Array | None) -> float:
    """Measure the Euclidean norm. None, as for a missing gradient, is the same as zeros."""
    return 0.0 if values is None else float(np.linalg.norm(values))


def distance(ours: Array | None, theirs: Array | None) -> float:
    """Measure the size of the difference."""
    a, b = (0.0 if each is None else each for each in (ours, theirs))
    with np.errstate(all="ignore"):
        gap = size(np.where(unequal(a, b), a - b, 0))
    return math.inf if math.isnan(gap) else gap


def relative_distance(actual: Sequence[float], expected: Sequence[float]) -> float:
    """Measure the distance between two samples, over the size of the expected one's numbers."""
    if len(actual) != len(expected):
        return math.inf
    gap = distance(np.array(actual, float), np.array(expected, float))
    whole = math.hypot(*filter(math.isfinite, expected))
    return gap and (gap / whole if whole else math.inf)
