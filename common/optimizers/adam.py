"""Adam adds the decay to the gradient, and AdamW adds it to the update."""

import numpy as np

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.models.table import Parameter
from sameloss.common.optimizers.rule import STEP, Rule


class Adam(Rule):
    squared_slots = ("exp_avg_sq",)

    def slots(self, parameter: Parameter) -> dict[str, Shape]:
        return {"exp_avg": parameter.shape, "exp_avg_sq": parameter.shape, STEP: ()}

    def direction(self, weight: Array, grad: Array, slots: Tensors, decay: float) -> Array:
        return self.normalised(grad + decay * weight, slots)

    def normalised(self, grad: Array, slots: Tensors) -> Array:
        # The betas have the type of the moments, as in Paddle's kernels.
        beta1, beta2 = map(slots["exp_avg"].dtype.type, self.settings.betas)
        slots[STEP] = np.array(int(slots[STEP]) + 1)
        slots["exp_avg"] = beta1 * slots["exp_avg"] + (1 - beta1) * grad
        slots["exp_avg_sq"] = beta2 * slots["exp_avg_sq"] + (1 - beta2) * grad * grad
        mean = slots["exp_avg"] / (1 - beta1 ** int(slots[STEP]))
        return np.asarray(mean / self._root_mean_square(slots))

    def denominator(self, slots: Tensors) -> Array | None:
        return self._root_mean_square(slots) if "exp_avg_sq" in slots else None

    def _root_mean_square(self, slots: Tensors) -> Array:
        beta2 = slots["exp_avg_sq"].dtype.type(self.settings.betas[1])
        mean_square = slots["exp_avg_sq"] / (1 - beta2 ** int(slots[STEP]))
        return np.asarray(np.sqrt(mean_square) + self.settings.epsilon)


class AdamW(Adam):
    def direction(self, weight: Array, grad: Array, slots: Tensors, decay: float) -> Array:
        return self.normalised(grad, slots) + decay * weight
