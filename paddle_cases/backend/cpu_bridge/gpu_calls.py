"""Answers what a trainer that was written for GPUs asks of its device."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import paddle

from sameloss.paddle_cases.backend.cpu_bridge import patch
from sameloss.suite.worker.workarounds import unproven

MIXED_PRECISION = "autocast and loss scaling, which Paddle turns off on a CPU"
MEMORY = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
IDLE = ("synchronize", "empty_cache", "reset_max_memory_allocated", "reset_max_memory_reserved")


class _GpuPlace:
    """A class, since libraries ask whether a place is an instance of it."""

    def __new__(cls, _index: int = 0) -> Any:
        return paddle.CPUPlace()


def install() -> None:
    for target in ("device:_convert_to_place", "tensor.creation:_get_paddle_place"):
        patch(f"paddle.{target}", _on_the_host)
    # `paddle.device` is a copy of the module in which its functions look for each other.
    paddle.set_device.__globals__["_convert_to_place"] = paddle.device._convert_to_place
    patch("paddle:CUDAPlace", lambda _: _GpuPlace)
    patch("paddle:Tensor.pin_memory", lambda _: paddle.Tensor.cuda)
    # Dropout now draws from the CPU's generator, so that is the one to save and restore.
    patch("paddle:get_cuda_rng_state", lambda _: paddle.get_rng_state)
    patch("paddle:set_cuda_rng_state", lambda _: paddle.set_rng_state)
    for module in (paddle.device, paddle.device.cuda):
        for name in filter(vars(module).get, (*MEMORY, *IDLE)):
            answer = 0 if name in MEMORY else None
            setattr(module, name, lambda *_, answer=answer, **__: answer)
    for name in ("auto_cast", "GradScaler.__init__"):
        patch(f"paddle.amp:{name}", _declaring_mixed_precision)


def _on_the_host(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def place(device: Any) -> Any:
        is_gpu = isinstance(device, str) and device.lower().startswith(("gpu", "cuda"))
        return original("cpu" if is_gpu else device)

    return place


def _declaring_mixed_precision(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        if signature.bind(*arguments, **options).arguments.get("enable", True):
            unproven(MIXED_PRECISION)
        return original(*arguments, **options)

    return call
