"""Tells from a few values whether two stored tensors are copies, perhaps in different types."""

import numpy as np

from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.inspection import numbers
from sameloss.common.state.dtypes import EPSILONS

SAMPLE = 256
TINY = 2.0**-24  # the step between float16's smallest values


def look_alike(one: StoredTensor, other: StoredTensor) -> bool:
    if one.shape != other.shape:
        return False
    box = (*(min(n, 1) for n in one.shape[:-1]), *(min(n, SAMPLE) for n in one.shape[-1:]))
    ours, theirs = (slicing.sliced(each, (0,) * len(box), box).read() for each in (one, other))
    if one.dtype == other.dtype or not {one.dtype, other.dtype} <= EPSILONS.keys():
        return ours.tobytes() == theirs.tobytes()
    ours, theirs = numbers.typed(ours, one.dtype), numbers.typed(theirs, other.dtype)
    ulp = max(EPSILONS[one.dtype], EPSILONS[other.dtype])
    return bool(np.allclose(ours, theirs, ulp, TINY, equal_nan=True))
