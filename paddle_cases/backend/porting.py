"""Lists, reads and assigns the tensors of a user's Paddle model, under neutral names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.incubate.nn import FusedLinear

from sameloss.common.arrays import Array, Shape
from sameloss.suite.backend.porting import ModelTensor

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


def is_model(value: object) -> bool:
    return isinstance(value, nn.Layer)


def is_stage(model: Any) -> bool:
    inner = layers(model)[""]
    return isinstance(inner, meta_parallel.PipelineLayer) and inner._num_stages > 1


def layers(model: Any) -> dict[str, Any]:
    return dict(_walk("", model))


def tensors(model: Any) -> list[ModelTensor]:
    found = []
    for prefix, layer in layers(model).items():
        for name, tensor in {**layer._parameters, **layer._buffers}.items():
            if tensor is None or name in layer._non_persistable_buffer_names_set:
                continue
            transposed = name in MATRICES and _stores_in_out(layer)
            neutral = _neutral_name(layer, name)
            found.append(
                ModelTensor(
                    f"{prefix}.{neutral}".lstrip("."),
                    layer,
                    tensor,
                    tuple(tensor.shape[::-1]) if transposed else _shape(layer, name, tensor),
                    transposed,
                    # Paddle keeps a batch norm's statistics as parameters.
                    is_buffer=name in layer._buffers or neutral in STATISTICS.values(),
                )
            )
    return found


def obstacle(entry: ModelTensor) -> str | None:
    tensor = entry.tensor
    is_split = getattr(tensor, "is_distributed", False) or hasattr(tensor, "fw_storage")
    if is_split or tensor.is_dist():
        return "is sharded"
    if not tensor.is_dense():
        return "is sparse"
    return None if tensor._is_initialized() or 0 in tensor.shape else "has no values yet"


def dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def read(tensor: Any) -> Array:
    return np.asarray(tensor.numpy())


def assign(tensor: Any, values: Array) -> None:
    # `set_value` would move it to the current device, but Adam's powers of beta stay on the host.
    source = paddle.to_tensor(np.array(values, order="C"), place=tensor.place)
    with paddle.no_grad():
        tensor.copy_(source, True)


def _walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(layer, paddle.DataParallel | meta_parallel.meta_parallel_base.MetaParallelBase):
        yield from _walk(prefix, layer._layers)
        return
    if isinstance(layer, GroupShardedStage2):  # its weights are whole
        yield from _walk(prefix, layer._layer)
        return
    yield prefix, layer
    for name, child in layer._sub_layers.items():
        if child is not None:
            yield from _walk(f"{prefix}.{name}".lstrip("."), child)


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
