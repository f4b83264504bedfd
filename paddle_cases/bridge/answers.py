"""Answers to fleet's questions about a device that is not there."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import core

from sameloss.paddle_cases.bridge import patch
from sameloss.suite.worker.place import Place

FLEET = "paddle.distributed.fleet"
SHARDING = f"{FLEET}.meta_parallel.sharding"


class Answering:
    """A module, as one of its users sees it: the same but for a few answers."""

    def __init__(self, module: Any, **answers: Any) -> None:
        self._module = module
        vars(self).update(answers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def install(place: Place) -> None:
    if not hasattr(paddle.distributed.ParallelEnv(), "_device_id"):
        paddle.distributed.ParallelEnv._device_id = 0
    # The flex checkpoint moves each shard "to the device" before it passes it on.
    patch("paddle:Tensor.cuda", lambda _: lambda tensor, *_, **__: tensor)
    patch("paddle.device:synchronize", lambda _: lambda *_: None)
    if place.layout.tp > 1:
        patch("paddle._C_ops:c_identity", lambda _: lambda tensor, *_: tensor.clone())
    if place.layout.schedule == "dualpipe_v":
        _answer_for_streams()
    if place.layout.sharding in ("stage2", "stage3"):
        # From a GPU this is a real copy, and these stages free the original afterwards.
        patch("paddle:Tensor.cpu", lambda _: lambda tensor: tensor.detach().clone())
        _answer_for_group_sharding()


def _answer_for_streams() -> None:
    """DualPipeV marks events on streams, to overlap work that on a CPU runs in turn."""
    module = f"{FLEET}.meta_parallel.dualpipev"
    no_stream = SimpleNamespace(stream_base=None)
    patch(
        f"{module}:deep_ep", lambda _: SimpleNamespace(get_event_from_custom_stream=lambda _: None)
    )
    patch("paddle.device:current_stream", lambda _: lambda *_: no_stream)
    core.ProcessGroupGloo.get_stream = lambda *_: None


def _answer_for_group_sharding() -> None:
    """These modules refuse a CPU by name, and parse "gpu:0" for a number. They get "gpu:0", and
    every move to that device stays where it is."""

    def on_gpu(module: Any) -> Answering:
        device = Answering(module.device, get_device=lambda: "gpu:0")
        return Answering(module, get_device=lambda: "gpu:0", device=device)

    def with_cuda(module: Any) -> Answering:
        return Answering(module, is_compiled_with_cuda=lambda: True)

    def stay(_original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *_, **__: nullcontext()

    patch("paddle.distributed.sharding.group_sharded:paddle", on_gpu)
    for stage in ("group_sharded_optimizer_stage2", "group_sharded_stage3"):
        patch(f"{SHARDING}.{stage}:paddle", on_gpu)
        patch(f"{SHARDING}.{stage}:core", with_cuda)
    for module in ("group_sharded_utils", "group_sharded_storage"):
        patch(f"{SHARDING}.{module}:device_guard", stay)
    patch(f"{SHARDING}.group_sharded_storage:cvt_to_device", lambda _: lambda tensor, *_: tensor)
