"""The causal transformer that every family starts from. A family overrides what differs.

The rows of the fused QKV are grouped by key head: its queries, its key, then its value. So any
contiguous range of whole key heads is a valid tensor-parallel shard.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy

from sameloss.common.arrays import Array
from sameloss.common.models.routing import Routing
from sameloss.common.models.table import INPUTS, OUTPUTS, Linear, Parameter, Sizes

EMBEDDING = "embed.weight"  # the token table, which in a tied model is also the output layer
HEAD = "head.weight"  # the output layer of a model that is not tied
LORA_SCALE = 0.5
NORM_EPSILON = 1e-5
MASKED = -1e4  # fits fp16, and is exactly zero after a softmax even in float64


class Arithmetic(NamedTuple):
    """The NumPy module, weights and rounding functions that a reference forward pass uses."""

    np: Any  # the module whose arrays the forward pass computes with
    weights: dict[str, Any]
    store: Callable[[Any], Any]  # rounds a result to the working precision, as a kernel would
    constant: Callable[[Array], Array]  # the same, for an array that has no gradient
    detach: Callable[[Any], Array]
    routing: Routing

    def project(self, x: Any, matrix: Any) -> Any:
        rows = self.np.reshape(x, (-1, x.shape[-1]))
        return self.np.reshape(rows @ matrix.T, (*x.shape[:-1], -1))

    def linear(self, name: str, x: Any) -> Any:
        product = self.project(x, self.weights[f"{name}.weight"])
        return self.store(product + self.weights.get(f"{name}.bias", 0))


class Decoder:
    """The base family: LayerNorm, a GELU MLP, biases, tied embeddings and no position encoding."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    # The table of parameters.

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Every parameter, in the order of the forward pass."""
        sizes = self.sizes
        table = Parameter(EMBEDDING, (sizes.vocabulary, sizes.hidden), 0, is_token_table=True)
        rows = [table, *self.opening_parameters()]
        norm_before = {"qkv": "attention_norm", "up": "mlp_norm"}
        for number in range(sizes.layers):
            for name, layer in self.linear_layers().items():
                if name in norm_before:
                    rows += self.norm_parameters(f"blocks.{number}.{norm_before[name]}")
                rows += layer.parameters(f"blocks.{number}.{name}")
            rows += self.expert_parameters(f"blocks.{number}")
        rows += self.norm_parameters("final_norm")
        rows += [] if sizes.tied else [table._replace(name=HEAD)]
        return {row.name: row for row in rows}

    def opening_parameters(self) -> Iterator[Parameter]:
        """The parameters between the token embedding and the first block."""
        yield from ()

    def expert_parameters(self, block: str) -> Iterator[Parameter]:
        yield from ()

    def initial_values(self, parameter: Parameter, random: numpy.random.RandomState) -> Array:
        """Draw starting values. None is all zeros or ones, so a swapped or dropped one shows."""
        spread = parameter.shape[-1] ** -0.5 if len(parameter.shape) > 1 else 0.1
        return random.normal(parameter.mean, spread, parameter.shape)

    def norm_parameters(self, prefix: str) -> Iterator[Parameter]:
        yield Parameter(f"{prefix}.weight", (self.sizes.hidden,), decays=False, mean=1.0)
        yield Parameter(f"{prefix}.bias", (self.sizes.hidden,), decays=False)

    def linear_layers(self) -> dict[str, Linear]:
        sizes, hidden = self.sizes, self.sizes.hidden
        fused = (sizes.heads + 2 * sizes.key_heads) * sizes.head_size
        adapter = {
            "lora_a": Linear(hidden, sizes.lora, False, None),
            "lora_b": Linear(sizes.lora, fused, False, OUTPUTS),
        }
        return {
            "qkv": Linear(hidden, fused, True, OUTPUTS),
            **(adapter if sizes.lora else {}),
            "out": Linear(hidden, hidden, True, INPUTS),
            "up": Linear(hidden, 4 * hidden, True, OUTPUTS),
            "down": Linear(4 * hidden, hidden, True, INPUTS),
        }

    # Constants, which the backends use too.

    def attention_bias(self) -> Array:
        """What is added to the scores, as [key head, query of that key, length, length]."""
        sizes, steps = self.sizes, numpy.arange(self.sizes.length)
        distance = steps[:, None] - steps[None, :]
        bias = numpy.where(distance < 0, MASKED, -self.slopes()[:, None, None] * distance)
        return bias.reshape(sizes.key_heads, -1, sizes.length, sizes.length)

    def slopes(self) -> Array:
        """How much each head's score falls with the distance to the key."""
        return numpy.zeros(self.sizes.heads)

    # The reference forward pass.

    def logits(
        self, ops: Arithmetic, tokens: Array, positions: Array | None, mask: Array | None
    ) -> Any:
        length = tokens.shape[1]
        positions = numpy.arange(length)[None] if positions is None else positions
        bias = self.attention_bias()[None, ..., :length, :length]
        if mask is not None:
            hidden_keys = (1 - mask).reshape(len(mask), 1, 1, -1, length) * (1 - numpy.eye(length))
            bias = bias + MASKED * hidden_keys
        bias = ops.constant(bias)

        x = self.opening(ops, ops.weights[EMBEDDING][tokens], positions)
        for block in (f"blocks.{number}" for number in range(self.sizes.layers)):
            x = ops.store(x + self.attention(ops, block, x, positions, bias))
            x = ops.store(x + self.mlp(ops, block, self.norm(ops, f"{block}.mlp_norm", x)))
        head = ops.weights[EMBEDDING if self.sizes.tied else HEAD]
        return ops.store(ops.project(self.norm(ops, "final_norm", x), head))

    def opening(self, ops: Arithmetic, x: Any, positions: Array) -> Any:
        return x

    def attention(self, ops: Arithmetic, block: str, x: Any, positions: Array, bias: Array) -> Any:
        np, sizes, (rows, length, _) = ops.np, self.sizes, x.shape
        normed = self.norm(ops, f"{block}.attention_norm", x)
        fused = ops.linear(f"{block}.qkv", normed)
        if sizes.lora:
            low_rank = ops.linear(f"{block}.lora_b", ops.linear(f"{block}.lora_a", normed))
            fused = ops.store(fused + LORA_SCALE * low_rank)
        fused = np.reshape(fused, (rows, length, sizes.key_heads, -1, sizes.head_size))
        fused = np.transpose(fused, (0, 2, 3, 1, 4))
        query, key, value = fused[:, :, :-2], fused[:, :, -2:-1], fused[:, :, -1:]
        query, key = self.rotate(ops, query, positions), self.rotate(ops, key, positions)
        scores = ops.store(query @ np.swapaxes(key, -1, -2) / math.sqrt(sizes.head_size) + bias)
        odds = np.exp(scores - ops.detach(scores).max(-1, keepdims=True))
        mixed = ops.store(ops.store(odds / np.sum(odds, -1, keepdims=True)) @ value)
        mixed = np.reshape(np.transpose(mixed, (0, 3, 1, 2, 4)), x.shape)
        return ops.linear(f"{block}.out", mixed)

    def rotate(self, ops: Arithmetic, x: Any, positions: Array) -> Any:
        """Puts the positions into queries or keys, for a family that does so."""
        return x

    def mlp(self, ops: Arithmetic, block: str, x: Any) -> Any:
        up = ops.linear(f"{block}.up", x)
        inner = math.sqrt(2 / math.pi) * (up + 0.044715 * up * up * up)
        return ops.linear(f"{block}.down", ops.store(up * (1 + ops.np.tanh(inner)) / 2))

    def norm(self, ops: Arithmetic, name: str, x: Any) -> Any:
        return self.scaled(ops, name, x - ops.np.sum(x, -1, keepdims=True) / self.sizes.hidden)

    def scaled(self, ops: Arithmetic, name: str, x: Any) -> Any:
        """Finish a norm: scale to a root mean square of 1, then apply the weight and the bias."""
        mean_square = ops.np.sum(x * x, -1, keepdims=True) / self.sizes.hidden
        x = x / ops.np.sqrt(mean_square + NORM_EPSILON)
        return ops.store(x * ops.weights[f"{name}.weight"] + ops.weights.get(f"{name}.bias", 0))
