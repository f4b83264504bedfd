"""Integer arithmetic on the bits of Paddle's tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from sameloss.common.arrays import Array, Shape
from sameloss.common.state.dtypes import recast
from sameloss.common.state.integers import TYPES, Host, Integers
from sameloss.suite.live.pieces import integers_of

_TYPES = {width: getattr(paddle, name) for width, name in TYPES.items()}


class OnHost(Host):
    def of(self, tensor: Any) -> Array:
        return integers_of(tensor, None if tensor.is_contiguous() else tensor.strides)

    def numbers(self, bits: Array, dtype: Any) -> list[float]:
        name = str(dtype).rpartition(".")[2]
        if name == "bfloat16":
            return super().numbers(recast(bits.view(np.uint16), name, "float32"), "float32")
        if not name.startswith("float8"):
            return super().numbers(bits, name)
        with _plainly_on(host := paddle.CPUPlace()):
            floats = paddle.to_tensor(bits, place=host).view(dtype).astype("float32")
            return super().numbers(floats.numpy(), "float32")


class OnDevice:
    joins_below = 1 << 21

    def __init__(self, place: Any) -> None:
        self._place = place

    def in_use(self) -> Any:
        return _plainly_on(self._place)

    def of(self, tensor: Any) -> Any:
        tensor = tensor.detach()
        tensor = paddle.as_real(tensor) if tensor.element_size() > 8 else tensor
        return tensor.view(_TYPES[tensor.element_size()])

    def width(self, integers: Any) -> int:
        return int(integers.element_size())

    def is_contiguous(self, integers: Any) -> bool:
        return bool(integers.is_contiguous())

    def view(self, integers: Any, width: int) -> Any:
        # Paddle scales a slice's offset, although it is in bytes, and so would view other memory.
        if integers.offset or not integers.is_contiguous() or integers.data_ptr() % width:
            integers = paddle.concat([integers])  # `contiguous()` changes its own tensor
        return integers.view(_TYPES[width])

    def widen(self, integers: Any) -> Any:
        return integers if integers.dtype == paddle.int64 else integers.astype("int64")

    def zeros(self, shape: Shape, like: Any) -> Any:
        return paddle.zeros(shape, like.dtype)

    def join(self, vectors: Sequence[Any]) -> Any:
        return paddle.concat(list(vectors))

    def take(self, integers: Any, places: Any) -> Any:
        return paddle.gather(integers.reshape([-1]), places)

    def dot(self, matrix: Any, vector: Any) -> Any:
        return (matrix * vector).sum(1)

    def send(self, array: Array) -> Any:
        return paddle.to_tensor(array, place=self._place)

    def fetch(self, integers: Any) -> Array:
        return np.asarray(integers.numpy())

    def numbers(self, bits: Array, dtype: Any) -> list[float]:
        return _HOST.numbers(bits, dtype)


@contextmanager
def _plainly_on(place: Any) -> Iterator[None]:
    """Paddle computes on the current device, and under AMP even a view may cast its input."""
    tracer = framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        with framework._dygraph_place_guard(place):
            yield
    finally:
        tracer._amp_level = level


_HOST = OnHost()
_DEVICES: dict[str, OnDevice] = {}


def integers(part: Any) -> Integers:
    place = part.place
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return _HOST
    if (name := str(place)) not in _DEVICES:
        _DEVICES[name] = OnDevice(framework._get_paddle_place(name[len("Place(") : -1]))
    return _DEVICES[name]
