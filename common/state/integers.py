"""The integer arithmetic that exact summaries need, on the host or on one device.

Besides these methods, they use what NumPy, Torch and Paddle spell alike: `shape`, `reshape`,
slices, `sum(axis)` and the operators. Sums and products of int64 wrap round in all three.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from sameloss.common.arrays import Array, Shape

TYPES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}  # by width: all that Paddle computes in


class Integers(Protocol):
    joins_below: int  # bytes. To copy a smaller tensor is quicker than to start work on it alone.

    def __hash__(self) -> int: ...

    def in_use(self) -> AbstractContextManager[Any]:
        """All other calls, and all arithmetic, happen inside this."""

    def of(self, tensor: Any) -> Any:
        """View a tensor's bits as one of TYPES. An item of several integers adds a last axis."""

    def width(self, integers: Any) -> int: ...

    def is_contiguous(self, integers: Any) -> bool: ...

    def view(self, integers: Any, width: int) -> Any:
        """Read the last axis as integers of another width. It copies only if it must."""

    def widen(self, integers: Any) -> Any:
        """Cast to int64."""

    def zeros(self, shape: Shape, like: Any) -> Any: ...

    def join(self, vectors: Sequence[Any]) -> Any: ...

    def take(self, integers: Any, places: Any) -> Any:
        """Pick some elements, as if it were flat. It may copy all of a strided tensor."""

    def dot(self, matrix: Any, vector: Any) -> Any: ...

    def send(self, array: Array) -> Any: ...

    def fetch(self, integers: Any) -> Array:
        """Wait for the device, and copy to the host."""

    def numbers(self, bits: Array, dtype: Any) -> list[float]:
        """Tell the values for which fetched bits stand, in a real type of the framework."""


class Host:
    """NumPy's arithmetic. It also serves the frameworks' tensors that are in the host's memory."""

    joins_below = 1 << 14

    def in_use(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def of(self, tensor: Any) -> Array:
        array = np.asarray(tensor)
        width = math.gcd(array.itemsize, 8)
        return (array if width == array.itemsize else array[..., None]).view(TYPES[width])

    def width(self, integers: Array) -> int:
        return integers.itemsize

    def is_contiguous(self, integers: Array) -> bool:
        return integers.flags.c_contiguous

    def view(self, integers: Array, width: int) -> Array:
        return np.ascontiguousarray(integers).view(TYPES[width])

    def widen(self, integers: Array) -> Array:
        return integers.astype(np.int64, copy=False)

    def zeros(self, shape: Shape, like: Array) -> Array:
        return np.zeros(shape, like.dtype)

    def join(self, vectors: Sequence[Array]) -> Array:
        return np.concatenate(vectors)

    def take(self, integers: Array, places: Array) -> Any:
        return integers.flat[places]

    def dot(self, matrix: Array, vector: Array) -> Any:
        # `einsum` is the quicker one once it has started.
        return np.einsum("ij,j->i", matrix, vector) if len(matrix) > 64 else matrix.dot(vector)

    def send(self, array: Array) -> Array:
        return array

    def fetch(self, integers: Array) -> Array:
        return integers

    def numbers(self, bits: Array, dtype: Any) -> list[float]:
        return list(map(float, bits.view(dtype).tolist()))


HOST = Host()


@functools.lru_cache(1024)
def constant(on: Integers, make: Callable[..., Array], *arguments: Any) -> Any:
    """Keep a small array on the device, since to send it would wait for the device each time."""
    return on.send(make(*arguments))


def joined(on: Integers, vectors: Sequence[Any]) -> Any:
    return vectors[0] if len(vectors) == 1 else on.join(vectors)
