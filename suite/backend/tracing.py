"""What a backend tells `check --against` of a user's layers and optimizer, in neutral terms."""

from collections.abc import Callable
from typing import Any, Protocol

from sameloss.suite.backend.porting import ModelTensor

Settings = dict[str, Any]  # plain values, under names and conventions that both frameworks share


class TracingModule(Protocol):
    def base_class(self) -> type:
        """The class of all layers."""

    def is_compiled(self, model: Any) -> bool:
        """Whether a compiler runs any part of it. A hook would change what it compiles."""

    def watch(
        self, layer: Any, enters: Callable[[Any], None], leaves: Callable[[Any], None]
    ) -> list[Any]:
        """Report the inputs and outputs of each call. Return handles that have `remove()`."""

    def parts(self, entry: ModelTensor) -> list[str]:
        """The names of the equal runs of rows in it: three if it is fused, and none if the other
        framework has no such tensor."""

    def is_dense(self, tensor: Any) -> bool:
        """Whether the porting module can read and assign it."""

    def settings(self, layer: Any) -> Settings: ...

    def rules(self, optimizer: Any) -> dict[int, Settings]:
        """The settings with which it updates each parameter, by the parameter's id."""
