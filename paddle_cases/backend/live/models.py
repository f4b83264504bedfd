"""Lists the layers, tensors and settings of Paddle's models."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import dygraph_sharding_optimizer
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.incubate.nn import FusedLinear
from paddle.jit.dy2static.program_translator import StaticFunction

from sameloss.common.arrays import Shape
from sameloss.common.state.keys import Role
from sameloss.suite.live.protocol import LayerKind, ModelTensor, Settings

LAYER = nn.Layer
STAGE1 = dygraph_sharding_optimizer.DygraphShardingOptimizer
STAGE1_V2 = dygraph_sharding_optimizer.DygraphShardingOptimizerV2
STAGE2 = group_sharded_optimizer_stage2.GroupShardedOptimizerStage2
STAGE3 = group_sharded_stage3.GroupShardedStage3
SHARDERS = STAGE1, STAGE1_V2, STAGE2  # of optimizers
ROLES = {
    **dict.fromkeys(SHARDERS, "wrapper"),
    paddle.Tensor: "plain",
    paddle.nn.Layer: "model",
    paddle.optimizer.Optimizer: "optimizer",
    paddle.optimizer.lr.LRScheduler: "scheduler",
    paddle.amp.AmpScaler: "scaler",
}
LINEAR = (
    nn.Linear,
    meta_parallel.ColumnParallelLinear,
    meta_parallel.RowParallelLinear,
    sequence_parallel_utils.ColumnSequenceParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear,
)
MATRICES = ("weight", "weight_orig", "weight_v")  # the last two under spectral and weight norm
BATCH_NORM = (nn.BatchNorm, nn.layer.norm._BatchNormBase)
STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}
NEUTRAL = {
    "eps": "epsilon",
    "variance_epsilon": "epsilon",
    "dim": "axis",
    "ksize": "kernel_size",
    "normalize_before": "norm_first",
}


def role(kind: type) -> str | None:
    return next((name for base, name in ROLES.items() if issubclass(kind, base)), None)


def layers(model: Any) -> dict[str, Any] | None:
    model = model.network if isinstance(model, paddle.Model) else model
    if not isinstance(model, paddle.nn.Layer):
        return None
    return dict(model.named_sublayers(include_self=True))


def children(layer: Any) -> Mapping[str, Any]:
    return dict(layer._sub_layers)


def wrapped(layer: Any) -> Any:
    if isinstance(layer, paddle.DataParallel | meta_parallel.meta_parallel_base.MetaParallelBase):
        return layer._layers
    return layer._layer if isinstance(layer, GroupShardedStage2 | STAGE3) else None


def own_tensors(layer: Any) -> list[tuple[str, Role, Any]]:
    # Paddle keeps a batch norm's statistics as parameters.
    found = [
        (name, Role.BUFFER if name in STATISTICS else Role.PARAMETER, parameter)
        for name, parameter in layer._parameters.items()
    ]
    unsaved = layer._non_persistable_buffer_names_set
    for name, buffer in layer._buffers.items():
        found.append((name, Role.UNSAVED_BUFFER if name in unsaved else Role.BUFFER, buffer))
    return [each for each in found if each[2] is not None]


def neutral(layer: Any, name: str, tensor: Any) -> ModelTensor:
    transposed, ours = name in MATRICES and _stores_in_out(layer), _neutral_name(layer, name)
    shape = tuple(tensor.shape[::-1]) if transposed else _shape(layer, name, tensor)
    is_buffer = name in layer._buffers or ours in STATISTICS.values()
    return ModelTensor(ours, layer, tensor, shape, transposed, is_buffer)


def kind_of(entry: ModelTensor) -> LayerKind | None:
    if entry.transposed:
        return LayerKind.LINEAR
    if isinstance(entry.layer, nn.Embedding | meta_parallel.VocabParallelEmbedding):
        return LayerKind.EMBEDDING
    return LayerKind.RESHAPED if isinstance(entry.layer, nn.LayerNorm | nn.Bilinear) else None


def fused_names(entry: ModelTensor) -> list[str]:
    return [entry.name]


def settings(layer: Any) -> Settings:
    found = {NEUTRAL.get(k.lstrip("_"), k.lstrip("_")): v for k, v in vars(layer).items()}
    if isinstance(layer, BATCH_NORM):  # Paddle's is the share of the old value
        found["momentum"] = 1 - layer._momentum
    if isinstance(layer, nn.AvgPool1D | nn.AvgPool2D | nn.AvgPool3D):
        found["count_include_pad"] = not layer.exclusive
    return found


def computes_in(layers: Mapping[str, Any]) -> set[str]:
    return set()


def hook_state(layers: Mapping[str, Any]) -> dict[str, Any]:
    return {}


def is_stage(model: Any) -> bool:
    return isinstance(model, meta_parallel.PipelineLayer) and model._num_stages > 1


def is_compiled(model: Any) -> bool:
    layers = model.sublayers(include_self=True)
    return any(isinstance(each.forward, StaticFunction) for each in layers)


def _stores_in_out(layer: Any) -> bool:
    if isinstance(layer, FusedLinear):
        return not layer.transpose_weight
    return isinstance(layer, LINEAR)


def _neutral_name(layer: Any, name: str) -> str:
    if isinstance(layer, BATCH_NORM):
        return STATISTICS.get(name, name)
    is_scale = name == "scale" and isinstance(layer, nn.layer.norm._InstanceNormBase)
    return "weight" if is_scale else name


def _shape(layer: Any, name: str, tensor: Any) -> Shape:
    if isinstance(layer, nn.LayerNorm) and name in ("weight", "bias"):  # Paddle flattens them
        return tuple(layer._normalized_shape)
    is_row = isinstance(layer, nn.Bilinear) and name == "bias"
    return tuple(tensor.shape[1:] if is_row else tensor.shape)
