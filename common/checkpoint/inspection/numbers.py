"""Stored values as numbers, in the types that NumPy lacks too."""

import math

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.dtypes import HALVES, recast


def typed(block: Array, dtype: str) -> Array:
    """The values of a block, which for some types was read as bits. Packed types stay bits."""
    if dtype == "bfloat16":
        return recast(block, dtype, "float32")
    if dtype == "complex32":
        return block.view(np.float16).astype(np.float32).view(np.complex64)
    if not dtype.startswith("float8"):
        return block
    import ml_dtypes  # here, since it takes longer to import than a gigabyte takes to read

    return np.asarray(block.view(getattr(ml_dtypes, dtype)), np.float32)


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex")) and not dtype.endswith("_x2")


def largest(block: Array, dtype: str) -> float:
    """The largest magnitude, which is NaN or infinite if any value is."""
    if dtype in HALVES:
        # Floats of one sign are ordered like their bits, and integers are far quicker to search.
        ends = [int(block.view(kind).max()) & 0x7FFF for kind in ("i2", "u2")]
        return float(typed(np.array([max(ends)], "u2").view(block.dtype), dtype)[0])
    values = typed(block, dtype)
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    high = float(values.max())
    return high if math.isnan(high) else max(abs(high), abs(float(values.min())))
