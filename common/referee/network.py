"""The model and its loss in NumPy, rounded as kernels round, and differentiated by `autograd`."""

import functools
from typing import Any

import autograd.numpy as np
import numpy
from autograd import grad_and_aux
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

from sameloss.common.arrays import Array, Tensors
from sameloss.common.data import IGNORED, Batch
from sameloss.common.models import family_of, initial_weights
from sameloss.common.models.decoder import Arithmetic
from sameloss.common.models.routing import Routing
from sameloss.common.referee.training import Training
from sameloss.common.spec.recipe import Model, Recipe


@functools.cache
def _type_of(precision: str) -> Any:
    if precision == "bf16":
        import ml_dtypes  # it takes up to a second, and few recipes need it

        return ml_dtypes.bfloat16
    return {"fp64": numpy.float64, "fp32": numpy.float32, "fp16": numpy.float16}[precision]


def _round(values: Array, precision: str) -> Array:
    wide = numpy.float64 if precision == "fp64" else numpy.float32
    return values.astype(_type_of(precision), copy=False).astype(wide, copy=False)


# Like a real kernel, each operation computes in a wide type and rounds its result to the working
# precision. The backward pass does the same.
_stored = primitive(_round)
defvjp(_stored, lambda _result, _values, precision: lambda grad: _round(grad, precision))


class Network:
    """A family's reference forward pass, in a chosen precision.

    Values here are NumPy arrays or autograd's boxes around them, hence `Any`.
    """

    def __init__(
        self, model: Model, weights: Tensors, precision: str, routing: Routing | None = None
    ) -> None:
        self._family, self._precision = family_of(model), precision
        stored = {name: self._store(values) for name, values in weights.items()}
        constant = functools.partial(_round, precision=precision)
        self._parts, self._routing = (np, stored, self._store, constant, getval), routing

    def loss(self, batch: Batch) -> Any:
        return cross_entropy(self.logits(batch), batch.labels)

    def logits(self, batch: Batch) -> Any:
        arithmetic = Arithmetic(*self._parts, self._routing or Routing())
        return self._family.logits(arithmetic, batch.tokens, batch.positions, batch.mask)

    def _store(self, values: Any) -> Any:
        if self._precision == "fp64" and values.dtype == numpy.float64:
            return values  # nothing to round, so spare autograd the step
        return _stored(values, self._precision)


class NetworkTraining(Training):
    """The training of one of our own families."""

    def __init__(self, recipe: Recipe, precision: str) -> None:
        super().__init__(recipe, precision, initial_weights(recipe.model, recipe.seed))

    def backward(self, batch: Batch, routing: Routing) -> tuple[Tensors, Array]:
        def scaled_loss(flat: Any) -> tuple[Any, Any]:
            network = Network(self.recipe.model, self._split(flat), self.precision, routing)
            losses = token_losses(network.logits(batch), batch.labels)
            return (losses.sum() / losses.size + routing.auxiliary_loss) * self.scale, losses

        # One vector, because autograd goes through a whole dictionary for each key that is read.
        weights = numpy.concatenate([values.ravel() for values in self.weights.values()])
        with numpy.errstate(over="ignore", invalid="ignore"):
            gradient, losses = grad_and_aux(scaled_loss)(weights)
        routing.auxiliary_loss = 0.0  # it holds the whole graph
        return self._split(gradient), losses

    def _split(self, flat: Any) -> Tensors:
        tensors, start = {}, 0
        for name, values in self.weights.items():
            tensors[name] = flat[start : start + values.size].reshape(values.shape)
            start += values.size
        return tensors


def cross_entropy(logits: Any, labels: Array) -> Any:
    losses = token_losses(logits, labels)
    return np.sum(losses) / losses.size


def token_losses(logits: Any, labels: Array) -> Any:
    """The loss of each label that is not ignored, sample after sample."""
    flat, counts = np.reshape(logits, (labels.size, -1)), labels.ravel() != IGNORED
    flat = flat - getval(flat).max(-1, keepdims=True)
    picked = flat[numpy.arange(labels.size), numpy.where(counts, labels.ravel(), 0)]
    return (np.log(np.sum(np.exp(flat), -1)) - picked)[counts]
