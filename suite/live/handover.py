"""What a backend does for `save_portable` and `load_portable`, beyond reading live objects."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from sameloss.common.arrays import Array
from sameloss.suite.live.protocol import Adapter, Part


class OptimizerAccess(Protocol):
    """A user's optimizer. Slots have the names of the portable checkpoint, such as `exp_avg`.

    A `parameter` is what this rank steps on, which may be a slice of the model's. Its slots and its
    master have the same shard. Arrays are flat, and lack the padding that a slice may have.
    """

    kind: str  # "SGD", "SGD with momentum", "Adam" or "AdamW"
    optimizer: Any  # the framework's own

    def slot_types(self, parameter: Any) -> dict[str, str]:
        """The slots that the parameter has after a step, without the step count."""

    def place(self, parameter: Any) -> tuple[int, int] | None:
        """The number of its group, and its own number in that."""

    def betas(self, parameter: Any) -> tuple[float, ...]:
        """Adam's, or none."""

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
        """Set the copy. The parameter stays as it is."""


def places(groups: Sequence[Sequence[Any]]) -> dict[int, tuple[int, int]]:
    """Number the parameters of an optimizer's groups, by their ids."""
    return {id(p): (g, at) for g, group in enumerate(groups) for at, p in enumerate(group)}


class Handover(Protocol):
    """What `save_portable` and `load_portable` need to know of a user's objects."""

    ADAPTERS: Sequence[Adapter]  # for the kinds of sharding that a hand-over carries

    def chunks(self, model: Any) -> list[Any]:
        """Return the layers that a model, a stage or a schedule runs, if it is this framework's."""

    def is_split(self, model: Any, optimizers: Sequence[Any]) -> bool:
        """Whether other ranks have other parts of the state. All ranks answer alike."""

    def prepare(self, layers: Sequence[Any], optimizers: Sequence[Any]) -> list[Any]:
        """Release gathered copies of the weights, and return the objects that shard optimizers.

        Raises UsageError for sharding that a hand-over does not carry."""

    def stages(self, chunks: Sequence[Any]) -> set[tuple[int, int]]:
        """The stages of a pipeline that run those: each one's index, and the number of all."""

    def obstacle(self, part: Part) -> str | None:
        """Why this rank cannot read or assign its shard of a model's tensor."""

    def has_extra_state(self, layer: Any) -> bool: ...

    def overwriter(self, layers: Sequence[Any], optimizers: Sequence[Any]) -> str | None:
        """Name the copies of the weights that a load would not reach, and say what helps."""

    def rounded(self, values: Array, like: Any) -> Array:
        """Round a master's values to a parameter's type, as the framework does."""

    def access(self, optimizer: Any) -> OptimizerAccess:
        """Raises UsageError for an optimizer whose state the other framework cannot take."""


class Exchange(Protocol):
    """Passes small objects between rank 0 and all the ranks of the default process group."""

    def gather(self, value: Any) -> list[Any]:
        """Only rank 0 gets the values."""

    def scatter(self, values: Sequence[Any]) -> Any: ...

    def broadcast(self, value: Any) -> Any: ...

    def store(self) -> Any:
        """Return the group's key-value store, with `add`, `set` and `get`, or None."""
