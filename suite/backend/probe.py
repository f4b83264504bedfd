"""What the recorder asks of a framework."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from sameloss.common.arrays import Array


@dataclass
class OptimizerState:
    """`slots` has (parameter, name, value); `counts` has the values that count its updates."""

    parameters: list[Any]
    slots: list[tuple[Any, str, Any]]
    rates: list[float]
    counts: dict[str, set[str]]
    settings: list[dict[str, Any]] = field(default_factory=list)


class Reader(Protocol):
    """`weights` and `optimizer` give None for an object that is not their framework's."""

    def is_tensor(self, value: object) -> bool: ...

    def arrays(self, tensor: Any) -> Iterator[Array]:
        """The bits of this rank's part, in pieces. Each is good until the next is asked for."""

    def numbers(self, tensor: Any) -> list[float]: ...

    def weights(self, model: Any) -> dict[str, Any] | None: ...

    def optimizer(self, optimizer: Any) -> OptimizerState | None: ...

    def generators(self) -> dict[str, bytes]: ...

    def place(self) -> tuple[int, int] | None:
        """The rank and the world size, if the framework has a process group."""
