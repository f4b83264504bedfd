"""Reads and overwrites a rank's share of one tensor or gradient, as part of the whole tensor."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.dtypes import FRACTION_BITS, HALVES, dtype_of, recast
from sameloss.common.state.regions import Region
from sameloss.suite.check.probe.outline import Form, region_of
from sameloss.suite.check.probe.trace import Link
from sameloss.suite.live.holdings import Held
from sameloss.suite.live.protocol import Tensors


def numbers(tensors: Tensors, tensor: Any) -> Array:
    """Copy a tensor to the host, in a type that NumPy can compute with."""
    dtype, bits = dtype_of(tensor), tensors.read(tensor)
    return recast(bits, dtype, "float32") if dtype in HALVES else bits


class Share:
    """A whole tensor in its neutral arrangement, with zeros where other ranks have the values."""

    def __init__(self, tensors: Tensors, form: Form, shards: Sequence[tuple[Any, Region]]) -> None:
        self.form, self._tensors, self._shards = form, tensors, shards
        first, region = shards[0]
        self._held: Array | None = None
        if region.size == math.prod(region.whole):
            self.values = self._neutral(numbers(tensors, first))
            return
        whole, held = None, np.zeros(math.prod(region.whole), bool)
        for tensor, region in shards:
            values = numbers(tensors, tensor).reshape(region.shape)
            whole = np.zeros(held.size, values.dtype) if whole is None else whole
            region.paste(whole.reshape(region.whole), values)
            region.paste(held.reshape(region.whole), np.ones(region.shape, bool))
        assert whole is not None
        self.values, self._held = self._neutral(whole), None if held.all() else self._neutral(held)

    def linked(self, index: int, link: Link) -> tuple[Array, Array | None]:
        """Arrange one run of its rows as the link's source. Also mark the elements that this rank
        holds, unless it has them all."""
        own = self._run(self.values, index)
        held = None if self._held is None else self._run(self._held, index)
        if not link.blocks:
            return own.reshape(link.shape), None if held is None else held.reshape(link.shape)
        values, marks = np.zeros(link.shape, own.dtype), np.zeros(link.shape, bool)
        for block in link.blocks:
            block.within_source(values)[...] = block.within(own)
            block.within_source(marks)[...] = True if held is None else block.within(held)
        return values, None if marks.all() else marks

    def fill(self, index: int, link: Link, source: Array) -> None:
        """Take one run of its rows from the link's source. `write` then changes the live tensor."""
        own = self._run(self.values, index)
        if not link.blocks:
            own[...] = source.reshape(own.shape)
        for block in link.blocks:
            block.within(own)[...] = block.within_source(source)

    def perturb(self, share: float, seed: int, is_mirrored: bool = False) -> None:
        """Move each weight up or down by whole units in its last place. Zeros stay.

        The directions depend only on the shape, so that replicas and tied weights stay equal."""
        if (dtype := dtype_of(self._shards[0][0])) not in FRACTION_BITS:
            return
        units = max(1, round(share * 2 ** FRACTION_BITS[dtype]))
        values = recast(self.values, self.values.dtype.name, dtype)
        bits = values.reshape(-1).view(f"u{values.itemsize}")
        random = np.random.RandomState([seed, zlib.crc32(repr(values.shape).encode())])
        up = (random.randint(2, size=bits.size, dtype=bool) != is_mirrored).astype(bits.dtype)
        movable = bits << 1 > 2 * units  # without its sign
        bits += movable * (up * (2 * units) - units)
        self.values = recast(values, dtype, self.values.dtype.name)

    def write(self, more: Iterable[tuple[Any, Region]] = ()) -> None:
        """Put the values into the live shards, and into `more`, such as master copies."""
        own = np.ascontiguousarray(self.values.T) if self.form.transposed else self.values
        for tensor, region in (*self._shards, *more):
            values, dtype = own.reshape(region.whole), dtype_of(tensor)
            values = values if region.size == own.size else region.cut(values)
            if dtype in FRACTION_BITS:
                values = recast(values, values.dtype.name, dtype)
            self._tensors.assign(tensor, values.reshape(tuple(tensor.shape)))

    def _neutral(self, values: Array) -> Array:
        shape = self.form.shape
        turned = values.reshape(shape[::-1]).T if self.form.transposed else values.reshape(shape)
        return np.asarray(turned, order="C")

    def _run(self, values: Array, index: int) -> Array:
        count = len(self.form.names)
        return values if count == 1 else np.split(values, count)[index]


def grouped(held: Iterable[Held]) -> dict[str, list[tuple[Any, Region]]]:
    """List the shards by their tensor's name. A sparse tensor has none."""
    found: dict[str, list[Held]] = {}
    for each in held:
        found.setdefault(each.key.full_name, []).append(each)
    return {
        name: [(h.values, r) for h in own if (r := h.region or (None if own[1:] else region_of(h)))]
        for name, own in found.items()
    }


def shares(
    tensors: Tensors, forms: Mapping[str, Form], held: Iterable[Held]
) -> Iterator[tuple[str, Share]]:
    """Read one tensor at a time."""
    for name, shards in grouped(held).items():
        if shards and name in forms and forms[name].names:
            yield name, Share(tensors, forms[name], shards)
