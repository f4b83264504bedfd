"""What a backend knows of a user's model and optimizer, in terms that both frameworks share.

Neutral names and shapes are Torch's: a linear layer's weight is [out, in], and a batch norm has
`running_mean` and `running_var`. Types have NumPy's names, and bfloat16 travels as uint16 bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from sameloss.common.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A parameter or a persistent buffer under one name. A tied one is listed under each name."""

    name: str  # neutral, and without the prefixes of wrappers such as DDP
    layer: Any  # the module that owns it
    tensor: Any
    shape: Shape  # neutral
    transposed: bool = False  # whether the layer stores it as [in, out]
    is_buffer: bool = False

    def to_neutral(self, values: Array) -> Array:
        """Arrange values that have the tensor's own shape: its own, its gradient or a moment."""
        return values.T if self.transposed else values.reshape(self.shape)

    def from_neutral(self, values: Array) -> Array:
        return values.T if self.transposed else values.reshape(tuple(self.tensor.shape))


class PortingModule(Protocol):
    """Lists, reads and assigns the tensors of a user's model."""

    def is_model(self, value: object) -> bool: ...

    def is_stage(self, model: Any) -> bool:
        """Whether it is known to be only this rank's part of a pipeline."""

    def layers(self, model: Any) -> dict[str, Any]:
        """Each module by its neutral name, parents first. The model itself is ""."""

    def tensors(self, model: Any) -> list[ModelTensor]: ...

    def obstacle(self, entry: ModelTensor) -> str | None:
        """Why this process cannot read or assign the whole tensor, as in "is sharded"."""

    def dtype(self, tensor: Any) -> str: ...

    def read(self, tensor: Any) -> Array:
        """Copy the bits to the host, in the tensor's own shape."""

    def assign(self, tensor: Any, values: Array) -> None:
        """Overwrite the tensor in place, with bits of its own type and shape."""


class OptimizerAccess(Protocol):
    """A user's optimizer. Slots have the names of the portable checkpoint, such as `exp_avg`."""

    kind: str  # "SGD", "SGD with momentum", "Adam" or "AdamW"
    parameters: list[Any]

    def trains(self, parameter: Any) -> bool:
        """False for a parameter that it holds, but that is frozen."""

    def slot_types(self, parameter: Any) -> dict[str, str]:
        """The slots that the parameter has after a step, without the step count."""

    def slots(self, parameter: Any) -> dict[str, Any]:
        """The live tensors. There are none before the parameter's first step."""

    def steps(self, parameter: Any) -> int | None:
        """The step count, if the parameter has slots and the rule keeps one."""

    def restore(self, parameter: Any, slots: Mapping[str, Array], steps: int | None) -> None:
        """Set the parameter's state. With no slots, it is as before the first step."""

    def wants_master(self, parameter: Any) -> bool:
        """Whether it steps on a float32 copy of the parameter."""

    def master(self, parameter: Any) -> Any:
        """That copy, or None if there is none yet."""

    def restore_master(self, parameter: Any, values: Array) -> None:
        """Set the copy, and round it into the parameter."""


class PortingOptimizerModule(Protocol):
    def access(self, optimizer: Any) -> OptimizerAccess:
        """Raise UsageError for an optimizer whose state the other framework cannot take."""
