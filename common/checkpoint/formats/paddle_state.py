"""Paddle's ways of keeping optimizer state, and the canonical ones. This imports no framework."""

import math

import numpy as np

from sameloss.common.arrays import Array

ACCUMULATORS = {"exp_avg": "moment1", "exp_avg_sq": "moment2", "momentum": "velocity"}
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
MASTER = "w"


def flex_key(name: str, accumulator: str | None = None) -> str:
    """As `AdamW.sharded_state_dict` spells it."""
    return f"{name}.{accumulator}_0" if accumulator else name


def power_after(steps: int, beta: float) -> Array:
    """Paddle keeps no step count but beta ** (steps + 1), rounded at each step."""
    return np.cumprod(np.full(steps + 1, beta, np.float32))[-1:]


def steps_of(powers: list[float], betas: tuple[float, float]) -> int:
    """The count that the powers stand for, or -1 if they are not what any count gives."""
    power, beta = max(zip(powers, betas, strict=True))  # the one that underflows later
    if not 0 < power <= 1:
        return -1
    steps = max(0, round(math.log(power) / math.log(np.float32(beta))) - 1)
    exact = (float(power_after(steps, each)[0]) for each in betas)
    agree = all(
        math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-30) for a, b in zip(powers, exact, strict=True)
    )
    return steps if agree else -1
