"""One framework's reader of live objects, and what is the same in all of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sameloss.common.arrays import Array
from sameloss.suite.live import protocol
from sameloss.suite.live.handover import Exchange, Handover
from sameloss.suite.live.pieces import padded, spread


@dataclass(frozen=True)
class Reader:
    framework: str
    tensors: protocol.Tensors
    models: protocol.Models
    optimizers: protocol.Optimizers
    process: protocol.Process
    hooks: protocol.Hooks
    tracing: protocol.Tracing
    handover: Handover
    exchange: Callable[[Sequence[Any]], Exchange]  # on the device of those layers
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

    def fill(self, tensor: Any, values: Array) -> None:
        """Overwrite this rank's shard of a tensor. Any padding after the values becomes zeros."""
        for part in self.tensors.local_parts(tensor):
            self.tensors.assign(part, padded(values, tuple(part.shape)))

    def neutral_layers(self, layer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        """Yield each layer without wrappers, parents first. A shared one comes under each name."""
        while (inner := self.models.wrapped(layer)) is not None:
            layer = inner
        yield path, layer
        for name, child in self.models.children(layer).items():
            if child is not None:
                yield from self.neutral_layers(child, f"{path}.{name}".lstrip("."))
