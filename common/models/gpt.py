"""GPT-2 adds a learned table of positions to the token embeddings."""

from collections.abc import Iterator
from typing import Any

from sameloss.common.arrays import Array
from sameloss.common.models.decoder import Arithmetic, Decoder
from sameloss.common.models.table import Parameter


class Gpt(Decoder):
    def opening_parameters(self) -> Iterator[Parameter]:
        yield Parameter("position.weight", (self.sizes.length, self.sizes.hidden))

    def opening(self, ops: Arithmetic, x: Any, positions: Array) -> Any:
        return ops.store(x + ops.weights["position.weight"][positions])
