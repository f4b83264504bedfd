"""Stored values as numbers, in the types that NumPy lacks too."""

import math

import numpy as np

from sameloss.common.arrays import Array


def typed(block: Array, dtype: str) -> Array:
    """The values of a block, which for some types was read as bits. Packed types stay bits."""
    if dtype == "bfloat16":  # the upper half of a float32
        return np.left_shift(block, 16, dtype=np.uint32).view(np.float32)
    if dtype == "complex32":
        return block.view(np.float16).astype(np.float32).view(np.complex64)
    return block.view(_type(dtype)).astype(np.float32) if dtype.startswith("float8") else block


def rounded(values: Array, dtype: str) -> Array:
    return values.astype(_type(dtype)).astype(values.dtype)


def _type(name: str) -> np.dtype:
    import ml_dtypes  # here, since it takes longer to import than a gigabyte takes to read

    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex")) and not dtype.endswith("_x2")


def largest(block: Array, dtype: str) -> float:
    """The largest magnitude, which is NaN or infinite if any value is."""
    if dtype in ("float16", "bfloat16"):
        # Floats of one sign are ordered like their bits, and integers are far quicker to search.
        ends = [int(block.view(kind).max()) & 0x7FFF for kind in ("i2", "u2")]
        return float(typed(np.array([max(ends)], "u2").view(block.dtype), dtype)[0])
    values = typed(block, dtype)
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    high = float(values.max())
    return high if math.isnan(high) else max(abs(high), abs(float(values.min())))
