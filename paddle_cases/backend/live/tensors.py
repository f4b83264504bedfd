"""Reads and assigns Paddle's tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from sameloss.common.arrays import Array, Shape
from sameloss.paddle_cases.backend.live.integers import integers as integers
from sameloss.suite.live.pieces import memory_of


def is_tensor(value: object) -> bool:
    return isinstance(value, paddle.Tensor)


def is_dense(tensor: Any) -> bool:
    return bool(tensor.is_dense() and tensor._is_initialized())


def obstacle(tensor: Any) -> str | None:
    is_split = getattr(tensor, "is_distributed", False) or hasattr(tensor, "fw_storage")
    if is_split or tensor.is_dist():
        return "is sharded"
    if not tensor.is_dense():
        return "is sparse"
    return None if tensor._is_initialized() or 0 in tensor.shape else "has no values yet"


def needs_gradient(tensor: Any) -> bool:
    return not tensor.stop_gradient


def shape(tensor: Any) -> Shape:
    return tuple(tensor.shape)


def local_parts(tensor: Any) -> Iterator[Any]:
    if getattr(tensor, "fw_storage", None) is not None:  # sharding stage 3 keeps a slice there
        tensor = tensor.fw_storage
    if tensor.is_dist():
        tensor = tensor._local_value()
    if tensor.is_sparse():
        tensor = tensor.values()
    if tensor._is_initialized():
        yield tensor.detach()


def numbers(part: Any, chosen: slice) -> list[float]:
    if part.dtype == paddle.float32 and part.place.is_cpu_place() and part.is_contiguous():
        values = memory_of(part).view("float32")[chosen]  # Paddle's slices are slow
    else:
        values = part.reshape([-1])[chosen].astype("float64").numpy()
    return list(map(float, values))


def read(tensor: Any) -> Array:
    return np.asarray(tensor.numpy())


def assign(tensor: Any, values: Array) -> None:
    # `set_value` would move it to the current device, but Adam's powers of beta stay on the host.
    source = paddle.to_tensor(np.array(values, order="C"), place=tensor.place)
    with paddle.no_grad():
        tensor.copy_(source, True)
