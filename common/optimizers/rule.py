"""What the referee and the checks need to know of an optimizer."""

from abc import ABC, abstractmethod
from typing import Protocol

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.models.table import Parameter

STEP = "step"  # the slot that counts a parameter's updates. It is the only one that is a scalar.


class Settings(Protocol):
    """What a rule needs of an `Optimizer`."""

    @property
    def betas(self) -> tuple[float, float]: ...
    @property
    def epsilon(self) -> float: ...
    @property
    def momentum(self) -> float: ...


class Rule(ABC):
    # The slots that hold squares of the gradient, and so have twice its relative rounding.
    squared_slots: tuple[str, ...] = ()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def slots(self, parameter: Parameter) -> dict[str, Shape]:
        """The state that is kept for this parameter. All of it starts as zeros."""

    @abstractmethod
    def direction(self, weight: Array, grad: Array, slots: Tensors, decay: float) -> Array:
        """Return the update for a learning rate of 1, and put the new state arrays in `slots`."""

    def denominator(self, slots: Tensors) -> Array | None:
        """The divisor of the gradient, if any. A small one magnifies the gradient's rounding."""
        return None
