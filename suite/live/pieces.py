"""Reads a live tensor's memory, in pieces or at a few places."""

import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.state.integers import HOST, TYPES

PIECE = 1 << 21  # the most elements that are copied at once, from a GPU or a strided tensor
_TYPES = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)} | {16: np.dtype("c16")}
_INTEGERS = _TYPES | {width: np.dtype(name) for width, name in TYPES.items()}


def pieces(tensor: Any) -> Iterator[Any]:
    """Yield slices in order. Only the shape decides the cuts, not the strides or the device."""
    size = math.prod(tensor.shape)
    if 0 < size <= PIECE:
        yield tensor
    elif size and (rows := PIECE * tensor.shape[0] // size):
        yield from (tensor[start : start + rows] for start in range(0, tensor.shape[0], rows))
    elif size:
        for row in range(tensor.shape[0]):
            yield from pieces(tensor[row])


def spread(size: int, count: int) -> slice:
    """A slice that takes up to `count` items, from all over a sequence."""
    return slice(None, None, max(1, -(-size // count)))


def padded(values: Array, shape: Shape) -> Array:
    """Give a shard's values the shape of its live tensor, which may have padding after them."""
    if padding := math.prod(shape) - values.size:
        values = np.pad(values.reshape(-1), (0, padding))
    return values.reshape(shape)


def memory_of(tensor: Any) -> Array:
    """Return a view of a dense CPU tensor's memory, which is valid while the tensor exists.

    `numpy()` does not work here: Paddle's copies, and Torch's stops FSDP from resizing the storage.
    """
    width = tensor.element_size()
    memory = _bytes(math.prod(tensor.shape) * width).from_address(tensor.data_ptr())
    return np.frombuffer(memory, _TYPES[width])


def integers_of(tensor: Any, strides: Sequence[int] | None) -> Array:
    """View a CPU tensor's bits in its own shape, while it exists. None means contiguous."""
    shape, width = tuple(tensor.shape), tensor.element_size()
    span = math.prod(shape)
    if strides and span:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        strides = [stride * width for stride in strides]
    memory = _bytes(span * width).from_address(tensor.data_ptr())
    integers: Array = np.ndarray(shape, _INTEGERS[width], memory, 0, strides if span else None)
    return integers if width <= 8 else HOST.of(integers)


@functools.lru_cache(256)
def _bytes(count: int) -> Any:
    """Making this type takes longer than reading a small tensor."""
    return ctypes.c_char * count
