"""One framework's reader of live objects, and what is the same in all of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sameloss.common.state.keys import Role
from sameloss.suite.live import protocol
from sameloss.suite.live.pieces import spread


@dataclass(frozen=True)
class Reader:
    framework: str
    tensors: protocol.Tensors
    models: protocol.Models
    optimizers: protocol.Optimizers
    process: protocol.Process
    hooks: protocol.Hooks
    tracing: protocol.Tracing
    # It raises UsageError for an optimizer whose state the other framework cannot take.
    access: Callable[[Any], protocol.OptimizerAccess]
    adapters: Sequence[protocol.Adapter] = ()  # in the order in which they place shards

    def gradient(self, tensor: Any) -> Any:
        """Return the gradient that an update would use, or None."""
        main = getattr(tensor, "main_grad", None)
        return tensor.grad if main is None and tensor.is_leaf else main

    def sample(self, tensor: Any, count: int) -> list[float]:
        """Read up to `count` values from all over each of this rank's parts."""
        found = []
        for part in self.tensors.local_parts(tensor):
            if not part.is_complex() and (size := math.prod(part.shape)):
                found += self.tensors.numbers(part, spread(size, count))
        return found

    def neutral_layers(self, layer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        """Yield each layer without wrappers, parents first. A shared one comes under each name."""
        while (inner := self.models.wrapped(layer)) is not None:
            layer = inner
        yield path, layer
        for name, child in self.models.children(layer).items():
            if child is not None:
                yield from self.neutral_layers(child, f"{path}.{name}".lstrip("."))

    def neutral_tensors(self, model: Any) -> Iterator[protocol.ModelTensor]:
        """Yield the parameters and the persistent buffers."""
        for path, layer in self.neutral_layers(model):
            for name, role, tensor in self.models.own_tensors(layer):
                if role is not Role.UNSAVED_BUFFER:
                    entry = self.models.neutral(layer, name, tensor)
                    yield replace(entry, name=f"{path}.{entry.name}".lstrip("."))
