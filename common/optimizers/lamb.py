"""LAMB scales AdamW's update to the norm of the weight, for the parameters that decay."""

import numpy as np

from sameloss.common.arrays import Array, Tensors
from sameloss.common.optimizers.adam import AdamW


class Lamb(AdamW):
    def direction(self, weight: Array, grad: Array, slots: Tensors, decay: float) -> Array:
        update = super().direction(weight, grad, slots, decay)
        return update * (np.linalg.norm(weight) / np.linalg.norm(update)) if decay else update
