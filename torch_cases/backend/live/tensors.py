"""Reads and assigns Torch's tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from sameloss.common.arrays import Array, Shape
from sameloss.torch_cases.backend.live.integers import integers as integers


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_packed = tensor.is_quantized or (tensor.is_floating_point() and tensor.element_size() < 2)
    return is_plain and not (is_packed or tensor.is_nested or tensor.is_meta)


def is_8_bit(tensor: Any) -> bool:
    """Whether this is one of torchao's moments: 8-bit `codes`, with a `scale` for each block."""
    return hasattr(tensor, "codes") and tensor.codes.dtype == torch.uint8


def obstacle(tensor: Any) -> str | None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "has no values yet"
    # DTensor, ShardedTensor, FSDP1's flat parameter and its views, and DeepSpeed's stage 3.
    marks = ("placements", "local_shards", "_is_flat_param", "_fsdp_flattened", "ds_tensor")
    if any(hasattr(tensor, mark) for mark in marks):
        return "is sharded"
    is_packed = tensor.is_quantized or hasattr(tensor, "__tensor_flatten__")
    return "is sparse or quantized" if is_packed or tensor.layout != torch.strided else None


def needs_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad)


def shape(tensor: Any) -> Shape:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def local_parts(tensor: Any) -> Iterator[Any]:
    if torch.nn.parameter.is_lazy(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor, and quantized subclasses
        for name in tensor.__tensor_flatten__()[0]:
            if is_tensor(inner := getattr(tensor, name)):
                yield from local_parts(inner)
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    elif tensor.untyped_storage().data_ptr():  # not on the meta device, nor freed by FSDP
        yield tensor.detach()


def local(tensor: Any) -> Any:
    """This rank's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def numbers(part: Any, chosen: slice) -> list[float]:
    return [float(x) for x in part.reshape(-1)[chosen].tolist()]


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
