"""Reads any nesting of tensors, arrays and plain values: as a fingerprint, or as numbers."""

import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.errors import UsageError
from sameloss.common.state.fingerprints import digest, fingerprint, unordered
from sameloss.common.state.integers import HOST
from sameloss.common.state.regions import Region
from sameloss.suite.live.pieces import pieces, spread
from sameloss.suite.live.reader import Reader


class Values:
    def __init__(self, readers: Sequence[Reader]) -> None:
        self.readers = readers

    def reader(self, value: object) -> Reader | None:
        for reader in self.readers:
            if reader.tensors.is_tensor(value):
                return reader
        return None

    def fingerprint(self, value: object) -> str:
        parts = (part for part in self._parts(value) if part[0])
        sums = [(size, fingerprint(blocks, Region.all_of([size]))) for size, blocks in parts]
        return digest(repr(sums).encode())

    def arrays(self, value: object) -> Iterator[Array]:
        """Yield all that this rank holds of it, in pieces. Each is valid only until the next."""
        return (piece for _, blocks in self._parts(value) for piece in blocks)

    def elements(self, value: object) -> int:
        return sum(unordered(HOST, [each])[0].total for each in self.arrays(value)) % 2**64

    def mean(self, loss: object) -> float | None:
        """Return the loss, or the mean if there is one for each sample or micro-batch."""
        values: list[float] = []
        for leaf in leaves(loss):
            try:
                if reader := self.reader(leaf):
                    for part in reader.tensors.local_parts(leaf):
                        values += reader.tensors.numbers(part, slice(None))
                else:
                    values += map(float, np.ravel(leaf))
            except (TypeError, ValueError):
                raise UsageError(
                    f"probe.step: loss must be a number or a tensor, not a {type(leaf).__name__}"
                ) from None
        return sum(values) / len(values) if values else None

    def sample(self, value: Any, count: int) -> list[float]:
        """A few values from all over a tensor. They tell rounding from a real difference."""
        if reader := self.reader(value):
            return reader.sample(value, count)
        if isinstance(value, np.ndarray | np.generic | Real):
            array = np.asarray(value)
            if array.dtype.kind in "biuf":
                return [float(each) for each in array.flat[spread(array.size, count)]]
        return []

    def generator(self, generator: Any) -> str | None:
        """The fingerprint of a generator object, or None for any other value."""
        if isinstance(generator, random.Random):
            return digest(repr(generator.getstate()).encode())
        if isinstance(generator, np.random.RandomState):
            return self.fingerprint(generator.get_state(legacy=False))
        if isinstance(generator, np.random.Generator):
            return self.fingerprint(generator.bit_generator.state)
        if any(reader.models.role(type(generator)) == "generator" for reader in self.readers):
            return digest(b"".join(each.tobytes() for each in self.arrays(generator.get_state())))
        return None

    def _parts(self, value: object) -> Iterator[tuple[int, Iterable[Array]]]:
        """Yield the size and the pieces of each array in it."""
        for leaf in leaves(value):
            if reader := self.reader(leaf):
                for part in reader.tensors.local_parts(leaf):
                    yield math.prod(part.shape), reader.tensors.bits(part)
            elif isinstance(leaf, np.ndarray | np.generic):
                yield leaf.size, pieces(np.asarray(leaf))
            elif isinstance(leaf, str | bytes | Real):  # another object's repr may be its address
                yield 1, [np.array([int(digest(repr(leaf).encode()), 16)], np.uint64)]


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        for item in value:
            yield from leaves(item)
    elif value is not None:
        yield value
