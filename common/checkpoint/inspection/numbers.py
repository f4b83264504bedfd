"""Stored values as numbers, in the types that NumPy lacks too."""

import ml_dtypes
import numpy as np

from sameloss.common.arrays import Array


def typed(block: Array, dtype: str) -> Array:
    """The values of a block, which for some types was read as bits. Packed types stay bits."""
    if dtype == "complex32":
        return block.view(np.float16).astype(np.float32).view(np.complex64)
    return block.view(getattr(ml_dtypes, dtype)) if is_half_or_less(dtype) else block


def is_half_or_less(dtype: str) -> bool:
    return dtype == "bfloat16" or dtype.startswith("float8")


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex")) and not dtype.endswith("_x2")


def largest(block: Array, dtype: str) -> float:
    """The largest magnitude, which is NaN or infinite if any value is.

    Floats of one sign are ordered like their bits, and integers are far quicker to search.
    """
    if dtype.startswith("complex"):
        parts = typed(block, dtype)
        return float(np.max(np.abs(parts.view(parts.real.dtype))))
    if not is_float(dtype):
        return max(abs(float(block.max())), abs(float(block.min())))
    signed, unsigned = block.view(f"i{block.itemsize}"), block.view(f"u{block.itemsize}")
    places = [signed.max().view(unsigned.dtype), unsigned.max()]
    if block.itemsize == 1:  # some spell NaN as a negative zero
        places.append(signed.min().view(unsigned.dtype))
    ends = typed(np.array(places).view(block.dtype), dtype)
    with np.errstate(invalid="ignore"):
        return float(np.max(np.abs(ends.astype(np.float64))))
