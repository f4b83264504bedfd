"""Lists, reads and assigns the tensors of a user's Torch model, under neutral names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from sameloss.common.arrays import Array
from sameloss.common.state.wrappers import LAYER_WRAPPERS
from sameloss.suite.backend.porting import ModelTensor


def is_model(value: object) -> bool:
    return isinstance(value, nn.Module)


def is_stage(model: Any) -> bool:
    return False  # a stage's module is an ordinary one


def layers(model: Any) -> dict[str, Any]:
    return dict(_walk("", model))


def tensors(model: Any) -> list[ModelTensor]:
    found = []
    for prefix, layer in layers(model).items():
        for name, tensor in (layer._parameters | layer._buffers).items():
            if tensor is None or name in layer._non_persistent_buffers_set:
                continue
            shape = () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            transposed = name == "weight" and _stores_in_out(layer)
            found.append(
                ModelTensor(
                    f"{prefix}.{name}".lstrip("."),
                    layer,
                    tensor,
                    shape[::-1] if transposed else shape,
                    transposed,
                    is_buffer=name in layer._buffers,
                )
            )
    return found


def obstacle(entry: ModelTensor) -> str | None:
    tensor = entry.tensor
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "has no values yet"
    # DTensor, ShardedTensor, FSDP1's flat parameter and its views, and DeepSpeed's stage 3.
    marks = ("placements", "local_shards", "_is_flat_param", "_fsdp_flattened", "ds_tensor")
    if any(hasattr(tensor, mark) for mark in marks):
        return "is sharded"
    is_packed = tensor.is_quantized or hasattr(tensor, "__tensor_flatten__")
    return "is sparse or quantized" if is_packed or tensor.layout != torch.strided else None


def dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def read(tensor: Any) -> Array:
    copy = tensor.detach().to("cpu", copy=True)
    if copy.dtype == torch.bfloat16:
        return np.asarray(copy.view(torch.int16).numpy()).view(np.uint16)
    return np.asarray(copy.numpy())


def assign(tensor: Any, values: Array) -> None:
    values = np.array(values, order="C")  # Torch takes no read-only array
    if tensor.dtype == torch.bfloat16:
        source = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    else:
        source = torch.from_numpy(values)
    with torch.no_grad():
        tensor.copy_(source)


def _walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any]]:
    is_replica = isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if is_replica else LAYER_WRAPPERS:
        if name in layer._modules:
            yield from _walk(prefix, layer._modules[name])
            return
    yield prefix, layer
    for name, child in layer._modules.items():  # `named_children` skips a shared module
        if child is not None:
            yield from _walk(f"{prefix}.{name}".lstrip("."), child)


def _stores_in_out(layer: Any) -> bool:
    """Transformers' `Conv1D`, as in GPT-2, is a linear layer with Paddle's orientation."""
    return any(
        each.__name__ == "Conv1D" and each.__module__.startswith("transformers.")
        for each in type(layer).__mro__
    )
