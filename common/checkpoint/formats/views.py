"""Arrays that stay in their file until they are read, whole or block by block."""

import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats.refusals import RefusedError, UnsupportedError
from sameloss.common.errors import CheckpointError
from sameloss.common.state.dtypes import BITS

BLOCK = 1 << 19  # bytes; two blocks and their difference fit in a core's cache
LEAST_ROWS = 32  # of a transposed matrix at a time, so that whole cache lines are read
MAX_EXPANDED = 1 << 28  # the bytes of a view that repeats its elements, as `expand` makes
MAX_AXES = 32  # the most that every NumPy takes

Advance = Callable[[int], None]  # is told how many more bytes were read
Start = Callable[[int], Advance]  # is told how many bytes are to be read


def numpy_type(dtype: str) -> np.dtype:
    try:
        found = np.dtype(BITS.get(dtype, dtype))
    except TypeError:
        raise UnsupportedError(f"a tensor has the type {dtype!r:.100}") from None
    if found.kind not in "biufc":
        raise TypeError(f"{dtype} is no type of number")
    return found


@contextmanager
def reading(source: Path) -> Iterator[None]:
    """Report a failure to parse `source` as a CheckpointError that names the file."""
    try:
        yield
    except (CheckpointError, PermissionError):
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{source} is missing") from None
    except UnsupportedError as error:
        raise RefusedError(f"{source} is not read: {error}") from None
    except RecursionError:
        raise RefusedError(f"{source} is not read: it nests too deeply") from None
    except Exception as error:
        reason = " ".join(f"{type(error).__name__} {error}".split())[:200]
        raise CheckpointError(f"{source} is truncated or damaged ({reason})") from None


@dataclass(eq=False)
class Extent:
    """A range of a file's bytes. Reading all of it checks its CRC-32, if it has one."""

    path: Path
    offset: int
    length: int
    crc: int | None = None
    content: bytes | None = None  # if it was short enough to be read already
    is_verified: bool = False

    def blocks(self, start: int, length: int) -> Iterator[bytes]:
        if self.content is not None:
            yield self.content[start : start + length]
            return
        crc, is_all = 0, self.crc is not None and length == self.length and not self.is_verified
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            for done in range(0, length, BLOCK):
                size = min(BLOCK, length - done)
                block = os.pread(file.fileno(), size, self.offset + start + done)
                if len(block) < size:
                    raise EOFError
                crc = zlib.crc32(block, crc) if is_all else crc
                yield block
        if not is_all:
            self.verify()
        elif crc != self.crc:
            raise CheckpointError(f"{self.path} fails its checksum")
        self.is_verified = True

    def read(self, start: int, length: int) -> Array:
        whole, done = np.empty(length, np.uint8), 0
        for block in self.blocks(start, length):
            whole[done : done + len(block)] = np.frombuffer(block, np.uint8)
            done += len(block)
        return whole

    def verify(self) -> None:
        if self.crc is not None and not self.is_verified:
            for _ in self.blocks(0, self.length):
                pass


@dataclass(frozen=True)
class View:
    """An array in an extent. `first` and `strides` count elements; no strides means C order."""

    extent: Extent
    dtype: str
    shape: Shape
    strides: Shape | None = None
    first: int = 0
    then: Callable[[Array], Array] | None = None  # what the stored values still need

    def __post_init__(self) -> None:
        numbers = (self.first, *self.shape, *(self.strides or ()))
        if len(self.shape) > MAX_AXES:
            raise UnsupportedError(f"a tensor has over {MAX_AXES} axes")
        if not all(type(n) is int and 0 <= n < 1 << 48 for n in numbers):
            raise ValueError("a tensor has an impossible shape")
        start, length = self.span
        if length and start + length > self.extent.length:
            raise ValueError("a tensor lies outside its bytes")
        if self.nbytes > max(self.extent.length, MAX_EXPANDED):
            raise UnsupportedError(f"a tensor expands to over {MAX_EXPANDED >> 20} MiB")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_type(self.dtype).itemsize

    @property
    def steps(self) -> Shape:
        """The strides, also if it is in C order."""
        return _c_strides(self.shape) if self.strides is None else self.strides

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.steps, _c_strides(self.shape), strict=True)
        return all(size < 2 or step == dense for size, step, dense in axes)

    @property
    def span(self) -> tuple[int, int]:
        """Where its bytes start in the extent, and how far they reach."""
        size, count = numpy_type(self.dtype).itemsize, math.prod(self.shape)
        if count and self.strides is not None:
            count = 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        return self.first * size, count * size

    def read(self) -> Array:
        if not self.nbytes:
            return np.empty(0, numpy_type(self.dtype))
        return self.within(self.extent.read(*self.span), self.span[0])

    def within(self, raw: Array, start: int) -> Array:
        """Its values, given the extent's bytes from `start` on."""
        dtype = numpy_type(self.dtype)
        strides = [each * dtype.itemsize for each in self.strides or ()] or None
        values = np.ndarray(self.shape, dtype, raw, self.span[0] - start, strides)
        return self.then(values) if self.then else values

    def blocks(self) -> Iterator[Array]:
        """The values in C order. Only an array that is stored in another is read whole."""
        if not self.nbytes:
            return
        if self.then or not self.is_contiguous:
            yield from blocks_of(self.read())
        else:
            dtype = numpy_type(self.dtype)
            yield from (np.frombuffer(each, dtype) for each in self.extent.blocks(*self.span))


def _c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def read_each(arrays: Sequence["View | Computed"]) -> Iterator[tuple[int, Array]]:
    """Yield each one's index and values. Views that interleave, as columns do, are read as one."""
    sharing: dict[Extent, list[tuple[int, View]]] = {}
    for index, array in enumerate(arrays):
        if isinstance(array, View):
            sharing.setdefault(array.extent, []).append((index, array))
        else:
            yield index, array.read()
    for extent, views in sharing.items():
        spans = [view.span for _, view in views]
        start, stop = min(at for at, _ in spans), max(map(sum, spans))
        if stop - start < sum(length for _, length in spans):
            raw = extent.read(start, stop - start)
            yield from ((index, view.within(raw, start)) for index, view in views)
        else:
            yield from ((index, view.read()) for index, view in views)


@dataclass(frozen=True)
class Computed:
    """An array that is worked out from stored ones when it is read."""

    read: Callable[[], Array]

    def blocks(self) -> Iterator[Array]:
        return blocks_of(self.read())


def blocks_of(values: Array) -> Iterator[Array]:
    step = BLOCK // values.itemsize
    for _, rows in in_c_order(values):
        flat = rows.reshape(-1)
        yield from (flat[at : at + step] for at in range(0, flat.size, step))


def in_c_order(values: Array) -> Iterator[tuple[int, Array]]:
    """Yield runs of contiguous rows, each after the number of its first."""
    if values.flags.c_contiguous:
        yield 0, values
        return
    count = max(LEAST_ROWS, BLOCK // values[:1].nbytes)
    for at in range(0, len(values), count):
        # A first copy in the given order fits in the cache, which makes a transpose far quicker.
        yield at, np.ascontiguousarray(np.array(values[at : at + count], order="K"))
