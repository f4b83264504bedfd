"""Qwen2 has rotary positions, RMSNorm, a gated MLP, and a bias on QKV alone."""

from collections.abc import Iterator
from typing import Any

import numpy

from sameloss.common.arrays import Array
from sameloss.common.errors import require
from sameloss.common.models.decoder import Arithmetic, Decoder
from sameloss.common.models.table import Linear, Parameter, Sizes

ROTARY_BASE = 10_000.0


def rotary_angles(sizes: Sizes) -> Array:
    """The angle by position and channel. Channel i pairs with channel i + head_size / 2."""
    frequencies = ROTARY_BASE ** (-numpy.arange(0, sizes.head_size, 2) / sizes.head_size)
    return numpy.outer(numpy.arange(sizes.length), numpy.concatenate([frequencies, frequencies]))


def gated(ops: Arithmetic, up: Any, gate: Any) -> Any:
    """`up` times the SiLU of `gate`."""
    return ops.store(up * gate * (1 + ops.np.tanh(gate / 2)) / 2)


class Qwen2(Decoder):
    def __init__(self, sizes: Sizes) -> None:
        require(sizes.head_size % 2 == 0, f"{sizes.family} needs an even head size")
        super().__init__(sizes)

    def norm_parameters(self, prefix: str) -> Iterator[Parameter]:
        yield next(super().norm_parameters(prefix))  # the weight, and no bias

    def linear_layers(self) -> dict[str, Linear]:
        usual = super().linear_layers()
        layers = {name: layer._replace(biased=name == "qkv") for name, layer in usual.items()}
        return {**layers, "gate": layers["up"]}

    def rotate(self, ops: Arithmetic, x: Any, positions: Array) -> Any:
        angles = rotary_angles(self.sizes)[positions][:, None, None]
        cos, sin = ops.constant(numpy.cos(angles)), ops.constant(numpy.sin(angles))
        half = self.sizes.head_size // 2
        return ops.store(x * cos + ops.np.concatenate([-x[..., half:], x[..., :half]], -1) * sin)

    def mlp(self, ops: Arithmetic, block: str, x: Any) -> Any:
        up, gate = ops.linear(f"{block}.up", x), ops.linear(f"{block}.gate", x)
        return ops.linear(f"{block}.down", gated(ops, up, gate))

    def norm(self, ops: Arithmetic, name: str, x: Any) -> Any:
        return self.scaled(ops, name, x)
