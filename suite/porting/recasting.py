"""Changes the type of an array, where that loses nothing. bfloat16 travels as uint16 bits."""

import numpy as np

from sameloss.common.arrays import Array


def recast(values: Array, old: str, new: str) -> Array:
    if old == new:
        return values
    if old == "bfloat16":
        values = np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        if new != "bfloat16":
            return values.astype(new)
        bits = values.astype(np.float32).view(np.uint32)
    return np.asarray(bits >> np.uint32(16)).astype(np.uint16)


def is_exact(values: Array, old: str, new: str) -> bool:
    """Whether the new type is of the same kind, and gives back every bit."""
    if _kind(old) != _kind(new):
        return False
    return recast(recast(values, old, new), new, old).tobytes() == values.tobytes()


def _kind(dtype: str) -> str:
    return "f" if dtype == "bfloat16" else np.dtype(dtype).kind
