"""The types of tensors, under NumPy's names: their widths, their epsilons, and casts."""

from typing import Any

import numpy as np

from sameloss.common.arrays import Array

# The floats that a training computes in, the coarsest first.
FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
EPSILONS = {dtype: 2.0**-bits for dtype, bits in FRACTION_BITS.items()}
HALVES = ("bfloat16", "float16")
PRECISIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # a recipe's spellings
# A rank has no ml_dtypes, so the types that NumPy lacks are read as their bits.
BITS = {"bfloat16": "u2", "complex32": "u4", "qint8": "i1", "quint8": "u1", "qint32": "i4"}
BITS |= {f"float8_{each}": "u1" for each in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")}
BITS |= dict.fromkeys(("float4_e2m1fn_x2", "quint4x2", "quint2x4"), "u1")
BITS |= dict.fromkeys(("bits1x8", "bits2x4", "bits4x2", "bits8"), "u1") | {"bits16": "u2"}


def dtype_of(tensor: Any) -> str:
    """Name the type of an array, or of either framework's tensor."""
    return str(tensor.dtype).rpartition(".")[2]


def recast(values: Array, old: str, new: str) -> Array:
    """Change an array's type, rounding to the nearest value. bfloat16 comes and goes as bits."""
    if old == new:
        return values
    if old == "bfloat16":  # the upper half of a float32
        values = np.asarray(np.left_shift(values, 16, dtype=np.uint32)).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        if new != "bfloat16":
            return values.astype(new, copy=False)
        bits = values.astype(np.float32).reshape(-1).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # a tie goes to the even one
    # Rounding could turn a NaN into a number.
    is_lost = np.isnan(bits.view(np.float32)) & (bits & 0xFFFF != 0)
    return np.where(is_lost, 0x7FC0, nearest).astype(np.uint16).reshape(values.shape)


def is_exact(values: Array, old: str, new: str) -> bool:
    """Whether the new type is of the same kind, and gives back every bit."""
    if _kind(old) != _kind(new):
        return False
    return recast(recast(values, old, new), new, old).tobytes() == values.tobytes()


def _kind(dtype: str) -> str:
    return "f" if dtype in FRACTION_BITS else np.dtype(dtype).kind
