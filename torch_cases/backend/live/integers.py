"""Integer arithmetic on the bits of Torch's tensors. Autograd and autocast ignore integers."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sameloss.common.arrays import Array, Shape
from sameloss.common.state.integers import TYPES, Host, Integers
from sameloss.suite.live.pieces import integers_of

_TYPES = {width: getattr(torch, name) for width, name in TYPES.items()}


class OnHost(Host):
    def of(self, tensor: Any) -> Array:
        return integers_of(tensor, None if tensor.is_contiguous() else tensor.stride())

    def numbers(self, bits: Array, dtype: Any) -> list[float]:
        return list(map(float, torch.from_numpy(bits).view(dtype).tolist()))


class OnDevice:
    joins_below = 1 << 21

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def in_use(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def of(self, tensor: Any) -> Any:
        tensor = tensor.conj() if tensor.is_conj() else tensor  # the bits as they are stored
        if (width := tensor.element_size()) > 8:
            return tensor.unsqueeze(-1).view(torch.int64)
        return tensor.view(_TYPES[width])

    def width(self, integers: Any) -> int:
        return int(integers.element_size())

    def is_contiguous(self, integers: Any) -> bool:
        return bool(integers.is_contiguous())

    def view(self, integers: Any, width: int) -> Any:
        try:
            return integers.view(_TYPES[width])
        except RuntimeError:  # it is strided, or starts in the middle of a word
            return integers.clone(memory_format=torch.contiguous_format).view(_TYPES[width])

    def widen(self, integers: Any) -> Any:
        return integers.long()

    def zeros(self, shape: Shape, like: Any) -> Any:
        return like.new_zeros(shape)

    def join(self, vectors: Sequence[Any]) -> Any:
        return torch.cat(list(vectors))

    def take(self, integers: Any, places: Any) -> Any:
        return integers.take(places)

    def dot(self, matrix: Any, vector: Any) -> Any:
        return (matrix * vector).sum(1)  # CUDA has no product of integer matrices

    def send(self, array: Array) -> Any:
        return torch.from_numpy(array).to(self._device)

    def fetch(self, integers: Any) -> Array:
        fetched: Array = integers.cpu().numpy()
        return fetched

    def numbers(self, bits: Array, dtype: Any) -> list[float]:
        return _HOST.numbers(bits, dtype)


_HOST = OnHost()
_on_device = functools.cache(OnDevice)


def integers(part: Any) -> Integers:
    return _HOST if part.is_cpu else _on_device(part.device)
