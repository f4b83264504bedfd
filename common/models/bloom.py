"""BLOOM has a LayerNorm after the embedding, and ALiBi in place of positions."""

import math
from collections.abc import Iterator
from typing import Any

import numpy

from sameloss.common.arrays import Array
from sameloss.common.models.decoder import Arithmetic, Decoder
from sameloss.common.models.table import Parameter


class Bloom(Decoder):
    def opening_parameters(self) -> Iterator[Parameter]:
        return self.norm_parameters("embed_norm")

    def slopes(self) -> Array:
        """ALiBi's slopes, a geometric series. Heads beyond a power of two get in-between values."""
        heads = self.sizes.heads
        power = 2 ** int(math.log2(heads))
        exponents = [*range(1, power + 1), *(numpy.arange(heads - power) + 0.5)]
        return numpy.asarray(2.0 ** (-8.0 * numpy.array(exponents, float) / power))

    def opening(self, ops: Arithmetic, x: Any, positions: Array) -> Any:
        return self.norm(ops, "embed_norm", x)
