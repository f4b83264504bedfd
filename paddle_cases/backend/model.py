"""The tiny transformer, as a list of layers. Each layer's `prefix` gives its canonical name."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

from sameloss.common import transformer
from sameloss.common.spec.recipe import Model, Recipe

# What goes from layer to layer: one tensor, or for irregular data (tensor, positions, mask).
Flow = Any


class RMSNorm(nn.Layer):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([size])

    def forward(self, x: Tensor) -> Tensor:
        wide = x.astype("float32")
        scale = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + transformer.NORM_EPSILON)
        return (wide * scale).astype(self.weight.dtype) * self.weight


def norm(model: Model) -> nn.Layer:
    if model.family == "qwen2":
        return RMSNorm(model.hidden)
    return nn.LayerNorm(model.hidden, transformer.NORM_EPSILON)


def linear(name: str, inputs: int, outputs: int, biased: bool, shards: int) -> nn.Layer:
    if shards == 1:
        return nn.Linear(inputs, outputs, bias_attr=None if biased else False)
    if transformer.splits_inputs(name):
        return meta_parallel.RowParallelLinear(
            inputs, outputs, has_bias=biased, input_is_parallel=True
        )
    return meta_parallel.ColumnParallelLinear(inputs, outputs, has_bias=biased, gather_output=False)


def unpack(flow: Flow) -> tuple[Tensor, Tensor, Tensor | None]:
    x, *extras = flow if isinstance(flow, tuple | list) else [flow]  # DualPipeV passes [tensor]
    return (x, extras[0], extras[1]) if extras else (x, paddle.arange(x.shape[1])[None], None)


def repack(x: Tensor, flow: Flow) -> Flow:
    return (x, *flow[1:]) if isinstance(flow, tuple | list) and flow[1:] else x


class Embedding(nn.Layer):
    """The token table, which is also the output layer.

    fleet's vocabulary-parallel layer needs equal shards, so the table is padded. The padding is
    never read, and never enters a portable checkpoint.
    """

    prefix = "embed."

    def __init__(self, model: Model, shards: int, weight: Tensor | None = None) -> None:
        super().__init__()
        self.vocabulary, self.shards = model.vocabulary, shards
        kind = meta_parallel.VocabParallelEmbedding if shards > 1 else nn.Embedding
        self.table = kind(-(-model.vocabulary // shards) * shards, model.hidden)
        if weight is not None:
            self.table.weight = weight

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, flow: Flow) -> Flow:
        return repack(self.table(unpack(flow)[0]), flow)

    def logits(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.vocabulary, self.shards)


class Head(nn.Layer):
    """The output layer outside a pipeline. Stage 3 gathers a weight for the layer that has it."""

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.weight, self.sizes = embedding.weight, (embedding.vocabulary, embedding.shards)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, *self.sizes)


def project(x: Tensor, table: Tensor, vocabulary: int, shards: int) -> Tensor:
    if shards == 1:
        return paddle.matmul(x, table, transpose_y=True)
    hybrid = fleet.get_hybrid_communicate_group()
    group, shard = hybrid.get_model_parallel_group(), hybrid.get_model_parallel_rank()
    own = paddle.matmul(mp_ops._c_identity(x, group), table, transpose_y=True)
    # Each rank's columns among zeros, summed: a gather whose gradient needs no kernel of its own.
    parts = [own if index == shard else paddle.zeros_like(own) for index in range(shards)]
    return mp_ops._mp_allreduce(paddle.concat(parts, -1), group=group)[..., :vocabulary]


class Opening(nn.Layer):
    """What lies between the token table and the first block."""

    prefix = ""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        if model.family == "gpt":
            self.position = nn.Embedding(model.length, model.hidden)
        if model.family == "bloom":
            self.embed_norm = norm(model)

    def forward(self, flow: Flow) -> Flow:
        x, positions, _ = unpack(flow)
        if self.model.family == "gpt":
            x = x + self.position(positions)
        if self.model.family == "bloom":
            x = self.embed_norm(x)
        return repack(functional.dropout(x, self.model.dropout, training=self.training), flow)


class Block(nn.Layer):
    """Under tensor parallelism it sees only its own key heads, the `shard`-th share of them."""

    def __init__(self, recipe: Recipe, number: int, shard: int, shards: int) -> None:
        super().__init__()
        self.prefix = f"blocks.{number}."
        self.model, self.recompute = recipe.model, recipe.recompute
        self.attention_norm, self.mlp_norm = norm(self.model), norm(self.model)
        for name, sizes in transformer.linear_layers(self.model).items():
            self.add_sublayer(name, linear(name, *sizes, shards))
        self.score_bias = np.split(transformer.attention_bias(self.model), shards)[shard]
        self.angles = transformer.rotary_angles(self.model)

    def forward(self, flow: Flow) -> Flow:
        if self.recompute and self.training:
            return repack(recompute(self._residuals, *unpack(flow)), flow)
        return repack(self._residuals(*unpack(flow)), flow)

    def _residuals(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        attended = self._attention(self.attention_norm(x), positions, mask)
        x = x + functional.dropout(attended, self.model.dropout, training=self.training)
        mixed = self._mlp(self.mlp_norm(x))
        return x + functional.dropout(mixed, self.model.dropout, training=self.training)

    def _attention(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        model, (rows, length, _) = self.model, x.shape
        fused = self.qkv(x).reshape([rows, length, -1, model.queries_per_key + 2, model.head_size])
        query, key, value = fused.transpose([0, 2, 3, 1, 4]).split([model.queries_per_key, 1, 1], 2)
        if model.family == "qwen2":
            query, key = self._rotate(query, positions), self._rotate(key, positions)
        bias = paddle.to_tensor(self.score_bias[..., :length, :length], "float32")
        if mask is not None:
            hidden_keys = (1 - mask).astype("float32").unsqueeze([1, 2, 3]) * (
                1 - paddle.eye(length)
            )
            bias = bias + transformer.MASKED * hidden_keys
        scores = paddle.matmul(query, key, transpose_y=True) * model.head_size**-0.5
        mixed = paddle.matmul(functional.softmax(scores + bias.astype(scores.dtype)), value)
        return self.out(mixed.transpose([0, 3, 1, 2, 4]).reshape([rows, length, -1]))

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = self.angles[positions.numpy()][:, None, None]
        cos, sin = (paddle.to_tensor(f(angles)).astype(x.dtype) for f in (np.cos, np.sin))
        first, second = x.chunk(2, -1)
        return x * cos + paddle.concat([-second, first], -1) * sin

    def _mlp(self, x: Tensor) -> Tensor:
        if self.model.family == "qwen2":
            return self.down(functional.silu(self.gate(x)) * self.up(x))
        return self.down(functional.gelu(self.up(x), approximate=True))


class Closing(nn.Layer):
    prefix = ""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.final_norm = norm(model)

    def forward(self, flow: Flow) -> Tensor:
        return self.final_norm(unpack(flow)[0])


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = unpack(logits)[0].astype("float32")
    return functional.cross_entropy(wide.flatten(0, 1), labels.flatten())


def canonical_layers(root: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
    """Each layer that has parameters of its own, with the prefix of their canonical names."""
    seen = set()
    for layer in root.sublayers():
        if isinstance(layer, Embedding) and layer.weight.name not in seen:
            seen.add(layer.weight.name)
            yield layer.prefix, layer.table
        elif isinstance(layer, Opening | Block | Closing):
            yield from ((f"{layer.prefix}{name}.", part) for name, part in layer.named_children())
