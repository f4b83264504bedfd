"""Reads any nesting of tensors, arrays and plain values: as a fingerprint, or as numbers."""

import dataclasses
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from sameloss.common.errors import UsageError
from sameloss.common.state.fingerprints import MODULUS, digest
from sameloss.common.state.regions import Region
from sameloss.suite.live import summaries
from sameloss.suite.live.reader import Reader

SAMPLED_VALUES = 8  # of each tensor


class Values:
    def __init__(self, readers: Sequence[Reader]) -> None:
        self.readers = readers

    def reader(self, value: object) -> Reader | None:
        for reader in self.readers:
            if reader.tensors.is_tensor(value):
                return reader
        return None

    def fingerprint(self, value: object) -> str:
        sums: list[object] = []
        for leaf in leaves(value):
            if isinstance(leaf, str | bytes | Real):  # another object's repr may be its address
                sums.append(leaf)
            for source, part in self._dense(leaf):
                region = Region.all_of(part.shape)
                sums.append((region.size, summaries.fingerprints(source, [(part, region)])))
        return digest(repr(sums).encode())

    def elements(self, value: object) -> int:
        parts = (part for leaf in leaves(value) for part in self._dense(leaf))
        return sum(summaries.unordered(source, [part])[0].total for source, part in parts) % MODULUS

    def add_samples(
        self, batch: dict[str, tuple[int, int]], of: str, inputs: Sequence[Any]
    ) -> None:
        """Add the rows of each input to the hash of its samples."""
        for index, leaf in enumerate(inputs):
            for source, part in self._dense(leaf):
                if len(part.shape):
                    name = f"{of} {index} {list(part.shape[1:])}"
                    total, count = batch.get(name, (0, 0))
                    added = summaries.by_sample(source, part)
                    batch[name] = (total + added.total) % MODULUS, count + added.count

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

    def sample(self, value: Any) -> dict[int, float]:
        """A few values from all over a tensor. They tell rounding from a real difference."""
        if isinstance(value, Real):
            return {0: float(value)}
        for source, part in self._dense(value):
            if self.reader(part) or part.dtype.kind in "biuf":
                shard = part, Region.all_of(part.shape)
                return summaries.samples(source, [shard], SAMPLED_VALUES)[0]
        return {}

    def generator(self, generator: Any) -> str | None:
        """The fingerprint of a generator object, or None for any other value."""
        if isinstance(generator, random.Random):
            return digest(repr(generator.getstate()).encode())
        if isinstance(generator, np.random.RandomState):
            return self.fingerprint(generator.get_state(legacy=False))
        if isinstance(generator, np.random.Generator):
            return self.fingerprint(generator.bit_generator.state)
        for reader in self.readers:
            if reader.models.role(type(generator)) == "generator":
                return digest(reader.tensors.read(generator.get_state()).tobytes())
        return None

    def _dense(self, leaf: object) -> Iterator[tuple[summaries.Source, Any]]:
        """Yield this rank's parts of a tensor or an array, unless they are empty."""
        if reader := self.reader(leaf):
            parts = reader.tensors.local_parts(leaf)
            yield from ((reader.tensors, part) for part in parts if math.prod(part.shape))
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.size:
            yield summaries.ARRAYS, np.asarray(leaf)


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
