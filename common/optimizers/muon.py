"""Muon orthogonalises the momentum of the blocks' linear layers. All else is left to AdamW."""

import math

import numpy as np

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.models.table import Parameter
from sameloss.common.optimizers.adam import AdamW

MOMENTUM = 0.95
COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(AdamW):
    def slots(self, parameter: Parameter) -> dict[str, Shape]:
        return {"momentum": parameter.shape} if parameter.is_linear else super().slots(parameter)

    def direction(self, weight: Array, grad: Array, slots: Tensors, decay: float) -> Array:
        if "momentum" not in slots:
            return super().direction(weight, grad, slots, decay)
        slots["momentum"] = MOMENTUM * slots["momentum"] + (1 - MOMENTUM) * grad
        update = _orthogonalised(MOMENTUM * slots["momentum"] + (1 - MOMENTUM) * grad)
        return math.sqrt(max(1, weight.shape[0] / weight.shape[1])) * update + decay * weight


def _orthogonalised(matrix: Array) -> Array:
    """The Newton-Schulz iteration. Torch runs it in bf16 whatever the precision of the weights, so
    the referee's working run does too, and the bounds follow."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    (a, b, c), x = COEFFICIENTS, _stored(matrix)
    x = _stored(x / _stored(np.maximum(np.linalg.norm(x), 1e-7).astype(x.dtype)))
    for _ in range(ITERATIONS):
        gram = _stored(x @ x.T)
        x = _stored(a * x + _stored(b * gram + c * gram @ gram) @ x)
    return x


def _stored(values: Array) -> Array:
    """Round fp32 to the 8 bits of bf16, and leave float64 as it is."""
    fraction, exponent = np.frexp(values)
    return (
        values if values.dtype == np.float64 else np.ldexp(np.round(fraction * 256), exponent - 8)
    )
