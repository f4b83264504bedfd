"""An optimizer's state for one parameter: each framework's names, and Paddle's step count."""

import math
from functools import lru_cache

import numpy as np

from sameloss.common.arrays import Array

TORCH_SLOTS = {"momentum": "momentum_buffer"}  # where Torch's name is not the canonical one
ACCUMULATORS = {"exp_avg": "moment1", "exp_avg_sq": "moment2", "momentum": "velocity"}  # Paddle's
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
MASTER = "w"
NO_COUNT = -1
Floats = tuple[float, ...]  # one for each beta


@lru_cache
def powers_after(steps: int, betas: Floats, dtype: str = "float32") -> Floats:
    """Compute what Paddle keeps instead of a count: beta ** (steps + 1), rounded at each step."""
    return tuple(float(_running_product(beta, steps + 1, dtype)[-1]) for beta in betas)


@lru_cache
def steps_of(powers: Floats, betas: Floats, dtype: str = "float32") -> int:
    """Find the count that gives these powers, or NO_COUNT. After an underflow, it is the least."""
    limits = np.finfo(dtype)
    beta, power = max(zip(betas, powers, strict=True))  # the one that underflows later
    if not 0 <= power < 1:
        return NO_COUNT
    exponent = math.log(max(power, float(limits.smallest_subnormal)), beta) if beta else 0
    steps = int(np.abs(_running_product(beta, 2 * int(exponent) + 2, dtype) - power).argmin())
    # A device may round each product otherwise than NumPy does, and may flush subnormals to zero.
    tolerance = {"rel_tol": (steps + 1) * float(limits.eps), "abs_tol": float(limits.tiny)}
    pairs = zip(powers, powers_after(steps, betas, dtype), strict=True)
    return steps if all(math.isclose(a, b, **tolerance) for a, b in pairs) else NO_COUNT


def _running_product(beta: float, length: int, dtype: str) -> Array:
    return np.cumprod(np.full(length, beta, dtype))
