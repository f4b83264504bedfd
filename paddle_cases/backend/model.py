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

from sameloss.common.models import family_of
from sameloss.common.models.decoder import MASKED
from sameloss.common.models.table import INPUTS, Linear
from sameloss.common.spec.recipe import Model, Recipe
from sameloss.paddle_cases.backend.families.decoder import layers_for

# What goes from layer to layer: one tensor, or for irregular data (tensor, positions, mask).
Flow = Any


def linear(layer: Linear, tp: int) -> nn.Layer:
    inputs, outputs, biased, split_axis = layer
    if tp == 1:
        return nn.Linear(inputs, outputs, bias_attr=None if biased else False)
    if split_axis == INPUTS:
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

    def __init__(self, model: Model, tp: int, weight: Tensor | None = None) -> None:
        super().__init__()
        self.vocabulary, self.tp = model.vocabulary, tp
        kind = meta_parallel.VocabParallelEmbedding if tp > 1 else nn.Embedding
        self.table = kind(-(-model.vocabulary // tp) * tp, model.hidden)
        if weight is not None:
            self.table.weight = weight

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, flow: Flow) -> Flow:
        return repack(self.table(unpack(flow)[0]), flow)

    def logits(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.vocabulary, self.tp)


class Head(nn.Layer):
    """The output layer when there is no pipeline.

    It holds the tied weight itself, because stage 3 gathers a weight for the layer that holds it.
    """

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.weight, self.sizes = embedding.weight, (embedding.vocabulary, embedding.tp)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, *self.sizes)


def project(x: Tensor, table: Tensor, vocabulary: int, tp: int) -> Tensor:
    if tp == 1:
        return paddle.matmul(x, table, transpose_y=True)
    hybrid = fleet.get_hybrid_communicate_group()
    group, tp_rank = hybrid.get_model_parallel_group(), hybrid.get_model_parallel_rank()
    own = paddle.matmul(mp_ops._c_identity(x, group), table, transpose_y=True)
    # Gather by summing each rank's zero-padded columns, so the gradient needs no special kernel.
    parts = [own if index == tp_rank else paddle.zeros_like(own) for index in range(tp)]
    return mp_ops._mp_allreduce(paddle.concat(parts, -1), group=group)[..., :vocabulary]


class Opening(nn.Layer):
    """What lies between the token table and the first block."""

    prefix = ""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.family = model, layers_for(model)
        for name, layer in self.family.opening_layers().items():
            self.add_sublayer(name, layer)

    def forward(self, flow: Flow) -> Flow:
        x, positions, _ = unpack(flow)
        x = self.family.opening(self, x, positions)
        return repack(functional.dropout(x, self.model.dropout, training=self.training), flow)


class Block(nn.Layer):
    """A transformer block. Under tensor parallelism it computes only this rank's key heads."""

    def __init__(self, recipe: Recipe, number: int, tp_rank: int, tp: int) -> None:
        super().__init__()
        self.prefix = f"blocks.{number}."
        self.model, self.recompute = recipe.model, recipe.recompute
        self.family, reference = layers_for(self.model), family_of(self.model)
        self.attention_norm, self.mlp_norm = self.family.norm(), self.family.norm()
        for name, layer in reference.linear_layers().items():
            self.add_sublayer(name, linear(layer, tp))
        self.score_bias = np.split(reference.attention_bias(), tp)[tp_rank]

    def forward(self, flow: Flow) -> Flow:
        if self.recompute and self.training:
            return repack(recompute(self._residuals, *unpack(flow)), flow)
        return repack(self._residuals(*unpack(flow)), flow)

    def _residuals(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        attended = self._attention(self.attention_norm(x), positions, mask)
        x = x + functional.dropout(attended, self.model.dropout, training=self.training)
        mixed = self.family.mlp(self, self.mlp_norm(x))
        return x + functional.dropout(mixed, self.model.dropout, training=self.training)

    def _attention(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        model, (rows, length, _) = self.model, x.shape
        fused = self.qkv(x).reshape([rows, length, -1, model.queries_per_key + 2, model.head_size])
        query, key, value = fused.transpose([0, 2, 3, 1, 4]).split([model.queries_per_key, 1, 1], 2)
        query, key = self.family.rotate(query, positions), self.family.rotate(key, positions)
        bias = paddle.to_tensor(self.score_bias[..., :length, :length], "float32")
        if mask is not None:
            hidden_keys = (1 - mask).astype("float32").unsqueeze([1, 2, 3]) * (
                1 - paddle.eye(length)
            )
            bias = bias + MASKED * hidden_keys
        scores = paddle.matmul(query, key, transpose_y=True) * model.head_size**-0.5
        mixed = paddle.matmul(functional.softmax(scores + bias.astype(scores.dtype)), value)
        return self.out(mixed.transpose([0, 3, 1, 2, 4]).reshape([rows, length, -1]))


class Closing(nn.Layer):
    prefix = ""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.final_norm = layers_for(model).norm()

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


def canonical_parameters(root: nn.Layer) -> dict[str, Tensor]:
    return {
        prefix + name: parameter
        for prefix, layer in canonical_layers(root)
        for name, parameter in layer.named_parameters()
    }
