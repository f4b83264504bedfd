"""Finds the parameter of each master copy that a trainer made by hand.

Nothing links the two but their shape and their values: the parameter is the copy, rounded.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sameloss.common.state.dtypes import FRACTION_BITS, dtype_of, recast
from sameloss.suite.live.protocol import Part, Placing
from sameloss.suite.live.reader import Reader

COMPARED_VALUES = 8


def find(reader: Reader, placing: Placing, strays: Sequence[Any]) -> dict[int, list[Part]]:
    """Return the parts of those of the optimizers' strays that are master copies, by their id."""
    stepped = (placing.parts.get(id(p), ()) for state in placing.states for p in state.parameters)
    taken = {id(part.owner) for parts in stepped for part in parts}
    free = [
        owner
        for owner in placing.owners()
        if id(owner) not in taken
        and reader.tensors.needs_gradient(owner)
        and dtype_of(owner) in FRACTION_BITS
    ]
    groups: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((strays, free)):
        for tensor in tensors:
            local = tuple(tuple(part.shape) for part in reader.tensors.local_parts(tensor))
            groups[reader.tensors.shape(tensor), local][side].append(tensor)
    found = {
        id(master): placing.parts[id(parameter)]
        for masters, parameters in groups.values()
        for master, parameter in _pairs(reader, masters, parameters)
    }
    sizes = [math.prod(reader.tensors.shape(each)) for each in free]
    for stray in strays if free and not found else ():
        if reader.tensors.shape(stray) == (sum(sizes),) and not found:  # one flat copy of them all
            found[id(stray)] = placing.joined(free, sizes)
    return {key: [part.as_master() for part in parts] for key, parts in found.items()}


def _pairs(reader: Reader, masters: list[Any], parameters: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair tensors of one shape by their values, and the rest in order: they may be lost."""
    masters = [each for each in masters if dtype_of(each) in FRACTION_BITS]
    if not (masters and parameters):
        return
    by_values: dict[tuple[str, bytes], deque[Any]] = defaultdict(deque)
    for parameter in parameters:
        dtype = dtype_of(parameter)
        by_values[dtype, _rounded(reader.sample(parameter, COMPARED_VALUES), dtype)].append(
            parameter
        )
    dtypes = list(dict.fromkeys(dtype for dtype, _ in by_values))
    paired: set[int] = set()
    for master in masters:
        values = reader.sample(master, COMPARED_VALUES)
        candidates = (by_values[dtype, _rounded(values, dtype)] for dtype in dtypes)
        if equal := next(filter(None, candidates), None):
            paired |= {id(master), id(equal[0])}
            yield master, equal.popleft()
    left = ([each for each in side if id(each) not in paired] for side in (masters, parameters))
    for master, parameter in zip(*left, strict=False):
        if FRACTION_BITS[dtype_of(master)] > FRACTION_BITS[dtype_of(parameter)]:
            yield master, parameter


def _rounded(values: list[float], dtype: str) -> bytes:
    return recast(np.array(values, np.float64), "float64", dtype).tobytes()
