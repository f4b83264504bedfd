"""Tensor fusion, under which the optimizer steps on flat buffers that the parameters are views of.

Paddle keeps no list of what is in a buffer, so the addresses say it.
"""

import math
from bisect import bisect_left
from typing import Any

from sameloss.paddle_cases.backend.live import tensors
from sameloss.suite.live.protocol import Placing


def place(placing: Placing) -> None:
    stepped = (each for state in placing.states for each in state.parameters)
    buffers = [each for each in stepped if id(each) not in placing.parts and tensors.is_dense(each)]
    if not buffers:
        return
    owned = (p for key, parts in placing.parts.items() for p in parts if key == id(p.owner))
    views = sorted((p for p in owned if tensors.is_dense(p.owner)), key=_address)
    for buffer in buffers:
        begin, width = buffer.data_ptr(), buffer.element_size()
        end = begin + math.prod(buffer.shape) * width
        first, last = (bisect_left(views, edge, key=_address) for edge in (begin, end))
        if inside := views[first:last]:
            placing.parts[id(buffer)] = [
                part.run(0, math.prod(part.owner.shape), (_address(part) - begin) // width)
                for part in inside
            ]


def _address(part: Any) -> int:
    return int(part.owner.data_ptr())
