"""The tiny transformer, as a list of layers. Each layer's `prefix` gives its canonical name."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import recompute, sequence_parallel_utils
from paddle.nn import functional

from sameloss.common.models import family_of
from sameloss.common.models.decoder import LORA_SCALE, MASKED
from sameloss.common.models.table import INPUTS, Linear
from sameloss.common.spec.recipe import Model, Recipe
from sameloss.paddle_cases.backend.training import tracker
from sameloss.paddle_cases.backend.training.families.decoder import layers_for
from sameloss.paddle_cases.backend.training.sequence import Split

# What goes from layer to layer: one tensor, or for data with masks (tensor, positions, mask).
Flow = Any


def linear(layer: Linear, tp: int, sp: bool = False) -> nn.Layer:
    inputs, outputs, biased, split_axis = layer
    if tp == 1 or split_axis is None:
        return nn.Linear(inputs, outputs, bias_attr=None if biased else False)
    row, column = meta_parallel.RowParallelLinear, meta_parallel.ColumnParallelLinear
    if sp:
        row = sequence_parallel_utils.RowSequenceParallelLinear
        column = sequence_parallel_utils.ColumnSequenceParallelLinear
    if split_axis == INPUTS:
        return row(inputs, outputs, has_bias=biased, input_is_parallel=True)
    return column(inputs, outputs, has_bias=biased, gather_output=False)


def unpack(flow: Flow) -> tuple[Tensor, Tensor, Tensor | None]:
    x, *extras = flow if isinstance(flow, tuple | list) else [flow]  # DualPipeV passes [tensor]
    return (x, extras[0], extras[1]) if extras else (x, paddle.arange(x.shape[1])[None], None)


def _unpack_part(flow: Flow, split: Split) -> tuple[Tensor, Tensor, Tensor | None]:
    """Like `unpack`, for a rank that may have only some of the positions."""
    x, positions, mask = unpack(flow)
    if mask is None and not split.is_whole:
        positions = paddle.to_tensor(split.queries[None])
    return x, positions, mask


def repack(x: Tensor, flow: Flow) -> Flow:
    return (x, *flow[1:]) if isinstance(flow, tuple | list) and flow[1:] else x


class Embedding(nn.Layer):
    """The token table, which in a tied model is also the output layer.

    fleet's vocabulary-parallel layer needs equal shards, so the table is padded. The padding is
    never read, and never enters a portable checkpoint.
    """

    prefix = "embed."

    def __init__(
        self, model: Model, tp: int, weight: Tensor | None = None, splits_loss: bool = False
    ) -> None:
        super().__init__()
        self.vocabulary, self.tp, self.splits_loss = model.vocabulary, tp, splits_loss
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
        projection = own_logits if self.splits_loss and self.training else project
        return projection(x, self.weight, self.vocabulary, self.tp)


class Head(nn.Layer):
    """The output layer when there is no pipeline.

    It holds the tied weight itself, because stage 3 gathers a weight for the layer that holds it.
    """

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.weight, self.sizes = embedding.weight, (embedding.vocabulary, embedding.tp)
        self.splits_loss = embedding.splits_loss

    def forward(self, x: Tensor) -> Tensor:
        projection = own_logits if self.splits_loss and self.training else project
        return projection(x, self.weight, *self.sizes)


class UntiedHead(Head):
    """An output layer with a table of its own, which is split and padded like the embedding."""

    prefix = "head."

    def __init__(self, model: Model, tp: int, splits_loss: bool = False) -> None:
        super().__init__(Embedding(model, tp, splits_loss=splits_loss))

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        axes = {"weight": 0} if self.weight.is_distributed else None
        return dist.build_sharded_state_dict(self.state_dict(), axes, structured_name_prefix)


def own_logits(x: Tensor, table: Tensor, vocabulary: int, _tp: int) -> Tensor:
    """This TP rank's columns of the logits. Those of the padding vanish in a softmax."""
    group, rows = fleet.get_hybrid_communicate_group().get_model_parallel_group(), table.shape[0]
    own = paddle.matmul(mp_ops._c_identity(x, group), table, transpose_y=True)
    is_padding = group.rank * rows + np.arange(rows) >= vocabulary
    return own + paddle.to_tensor(MASKED * is_padding, "float32").astype(own.dtype)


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

    def __init__(self, model: Model, split: Split | None = None) -> None:
        super().__init__()
        self.model, self.family = model, layers_for(model)
        self.split = split or Split(model.length)
        for name, layer in self.family.opening_layers().items():
            self.add_sublayer(name, layer)

    def forward(self, flow: Flow) -> Flow:
        x, positions, _ = _unpack_part(flow, self.split)
        x = self.split.scatter(self.family.opening(self, x, positions))
        return repack(tracker.dropout(x, self.model.dropout, self.training, self.split.sp), flow)


class Block(nn.Layer):
    """A transformer block. Under tensor parallelism it computes only this rank's key heads."""

    def __init__(
        self, recipe: Recipe, number: int, tp_rank: int, tp: int, split: Split | None = None
    ) -> None:
        super().__init__()
        self.number, self.prefix = number, f"blocks.{number}."
        self.model, self.recompute = recipe.model, recipe.recompute
        self.split = split or Split(self.model.length)
        self.family, reference = layers_for(self.model), family_of(self.model)
        self.attention_norm, self.mlp_norm = self.family.norm(), self.family.norm()
        for name, layer in reference.linear_layers().items():
            self.add_sublayer(name, linear(layer, tp, self.split.sp))
        for name, layer in self.family.expert_layers(self.split).items():
            self.add_sublayer(name, layer)
        self.split.mark(self)
        self.body: Callable[..., Tensor] = self._residuals  # a trainer may compile it
        queries, keys = self.split.queries[:, None], self.split.keys
        self.score_bias = np.split(reference.attention_bias(), tp)[tp_rank][..., queries, keys]
        self.is_other = (queries != keys).astype(np.float32)  # no mask hides a token from itself

    def forward(self, flow: Flow) -> Flow:
        x, positions, mask = _unpack_part(flow, self.split)
        if not (self.recompute and self.training):
            return repack(self.body(x, positions, mask), flow)
        x.stop_gradient = False  # after frozen layers, `recompute` would give no gradients at all
        return repack(recompute(self.body, x, positions, mask), flow)

    def _residuals(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        attended = self._attention(self.attention_norm(x), positions, mask)
        x = x + tracker.dropout(attended, self.model.dropout, self.training, self.split.sp)
        mixed = self.family.mlp(self, self.mlp_norm(x))
        return x + tracker.dropout(mixed, self.model.dropout, self.training, self.split.sp)

    def _attention(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        model, split, fused = self.model, self.split, self.qkv(x)
        if model.lora:
            fused = fused + LORA_SCALE * self.lora_b(self.lora_a(x))
        fused = split.swapped(fused)
        rows, length, _ = fused.shape
        fused = fused.reshape([rows, length, -1, model.queries_per_key + 2, model.head_size])
        query, key, value = fused.transpose([0, 2, 3, 1, 4]).split([model.queries_per_key, 1, 1], 2)
        query, key = self.family.rotate(query, positions), self.family.rotate(key, positions)
        key, value = split.all_keys(key), split.all_keys(value)
        bias = paddle.to_tensor(self.score_bias[..., :length, : key.shape[3]], "float32")
        if mask is not None:
            hidden_keys = (
                (1 - mask).astype("float32").unsqueeze([1, 2] if mask.ndim == 3 else [1, 2, 3])
            )
            bias = bias + MASKED * (hidden_keys * paddle.to_tensor(self.is_other, "float32"))
        scores = paddle.matmul(query, key, transpose_y=True) * model.head_size**-0.5
        odds = functional.softmax(scores + bias.astype(scores.dtype))
        if model.attention_dropout:
            odds = tracker.dropout(odds, model.dropout, self.training, is_split=True)
        mixed = paddle.matmul(odds, value).transpose([0, 3, 1, 2, 4]).reshape([rows, length, -1])
        return self.out(split.swapped(mixed))


class Closing(nn.Layer):
    prefix = ""

    def __init__(self, model: Model, split: Split | None = None) -> None:
        super().__init__()
        self.final_norm, self.split = layers_for(model).norm(), split or Split(model.length)
        self.split.mark(self)

    def forward(self, flow: Flow) -> Tensor:
        return self.split.gather(self.final_norm(unpack(flow)[0]))


def cross_entropy(logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    wide = unpack(logits)[0].astype("float32")
    return functional.cross_entropy(wide.flatten(0, 1), labels.flatten(), reduction=reduction)


def canonical_layers(root: nn.Layer) -> Iterator[tuple[str, nn.Layer]]:
    """Each layer that has parameters of its own, with the prefix of their canonical names."""
    seen = set()
    for layer in root.sublayers():
        if isinstance(layer, Embedding) and layer.weight.name not in seen:
            seen.add(layer.weight.name)
            yield layer.prefix, layer.table
        elif isinstance(layer, UntiedHead):
            yield layer.prefix, layer
        elif isinstance(layer, Opening | Block | Closing):
            yield from ((f"{layer.prefix}{name}.", part) for name, part in layer.named_children())


def canonical_parameters(root: nn.Layer) -> dict[str, Tensor]:
    return {
        prefix + name: parameter
        for prefix, layer in canonical_layers(root)
        for name, parameter in layer.named_parameters()
    }
