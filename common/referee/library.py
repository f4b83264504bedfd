"""The referee of a library's model, for which there is no forward pass in NumPy.

Transformers computes the losses and gradients in a phase of their own: in float64, and again with
float32's rounding. The updates and the bounds are the referee's, as for any model.
"""

from collections.abc import Callable, Collection

import numpy as np

from sameloss.common.arrays import Array, Tensors
from sameloss.common.data import Batch
from sameloss.common.models.routing import Routing
from sameloss.common.models.table import Parameter
from sameloss.common.referee.training import Training
from sameloss.common.spec.recipe import Recipe

LOSS = "loss"
# The moments under which that phase records: the starting weights, each step in each precision,
# and the first step once more without each setting of the configuration.
START, PRECISIONS, WITHOUT = "start", ("fp64", "fp32"), "without"

Backward = Callable[[Tensors, Batch], Tensors]  # from weights, the gradients and the `LOSS`


class LibraryTraining(Training):
    """Training that takes its gradients from a library, live or as they were recorded."""

    def __init__(
        self,
        recipe: Recipe,
        precision: str,
        start: Tensors,
        trained: Collection[str],
        backward: Backward,
    ) -> None:
        self._table = {n: Parameter(n, start[n].shape, trains=n in trained) for n in start}
        self._library_backward = backward
        super().__init__(recipe, precision, start)

    @property
    def table(self) -> dict[str, Parameter]:
        return self._table

    def backward(self, batch: Batch, routing: Routing) -> tuple[Tensors, Array]:
        gradients = dict(self._library_backward(self.weights, batch))
        return gradients, np.atleast_1d(gradients.pop(LOSS))
