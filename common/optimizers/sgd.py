"""SGD, with or without momentum. The decay is added to the gradient."""

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.models.table import Parameter
from sameloss.common.optimizers.rule import Rule


class Sgd(Rule):
    def slots(self, parameter: Parameter) -> dict[str, Shape]:
        return {"momentum": parameter.shape} if self.settings.momentum else {}

    def direction(self, weight: Array, grad: Array, slots: Tensors, decay: float) -> Array:
        grad = grad + decay * weight
        if self.settings.momentum:
            grad = slots["momentum"] = self.settings.momentum * slots["momentum"] + grad
        return grad
