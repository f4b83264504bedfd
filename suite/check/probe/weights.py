"""Reads and overwrites a traced model's tensors and gradients, in their neutral arrangement."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.dtypes import FRACTION_BITS, HALVES, dtype_of, recast
from sameloss.suite.live.protocol import ModelTensor, Tensors


def numbers(tensors: Tensors, tensor: Any) -> Array:
    """Copy a tensor to the host, in a type that NumPy can compute with."""
    dtype, bits = dtype_of(tensor), tensors.read(tensor)
    return recast(bits, dtype, "float32") if dtype in HALVES else bits


@dataclass(frozen=True)
class Part:
    """One of `count` equal runs of rows. Its methods take the tensor, or its gradient."""

    tensors: Tensors
    entry: ModelTensor
    index: int
    count: int

    @property
    def shape(self) -> list[int]:
        whole = self.entry.shape
        return [whole[0] // self.count, *whole[1:]] if whole else []

    def read(self, tensor: Any) -> Array:
        whole = self.entry.to_neutral(numbers(self.tensors, tensor))
        return whole if self.count == 1 else np.split(whole, self.count)[self.index]

    def write(self, tensor: Any, values: Array) -> None:
        if self.count > 1:
            runs = np.split(self.entry.to_neutral(numbers(self.tensors, tensor)), self.count)
            runs[self.index] = values
            values = np.concatenate(runs)
        dtype = dtype_of(tensor)
        if dtype in FRACTION_BITS and values.dtype.kind == "f":
            values = recast(values, values.dtype.name, dtype)
        else:
            values = values.astype(self.tensors.read(tensor).dtype)
        self.tensors.assign(tensor, self.entry.from_neutral(values))


def perturb(tensors: Tensors, tensor: Any, share: float, random: np.random.RandomState) -> None:
    """Move each weight up or down by whole units in its last place. Zeros stay."""
    if (dtype := dtype_of(tensor)) not in FRACTION_BITS:
        return
    units = max(1, round(share * 2 ** FRACTION_BITS[dtype]))
    values = np.array(tensors.read(tensor), order="C")
    bits = values.reshape(-1).view(f"u{values.itemsize}")
    movable = bits << 1 > 2 * units  # without its sign
    up = random.randint(2, size=bits.size, dtype=bool)
    np.add(bits, units, out=bits, where=movable & up)
    np.subtract(bits, units, out=bits, where=movable & ~up)
    tensors.assign(tensor, values)
