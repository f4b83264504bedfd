"""Stubs for the device APIs that fleet calls even when it runs on a CPU."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.base import core

from sameloss.common.spec.layout import Layout
from sameloss.paddle_cases.backend import OVERLAP
from sameloss.paddle_cases.backend.cpu_bridge import COPIES, OVERLAPPING, collectives, patch
from sameloss.suite.worker.workarounds import unproven

FLEET = "paddle.distributed.fleet"
SHARDING = f"{FLEET}.meta_parallel.sharding"


class ModuleProxy:
    """A proxy for a module, with a few attributes overridden. Other importers are not affected."""

    def __init__(self, module: Any, **overrides: Any) -> None:
        self._module = module
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def install(layout: Layout) -> None:
    _stub_basics()
    if layout.sharding == OVERLAP:
        unproven(OVERLAPPING)
    if layout.tp > 1:
        _stub_identity()
    if layout.schedule == "dualpipe_v":
        _stub_streams()
    if layout.sharding in ("stage2", "stage3"):
        unproven(COPIES)
        _stub_group_sharding()


def install_for_all() -> None:
    """Install what any layout needs."""
    _stub_basics()
    _stub_identity()
    _stub_streams()
    _stub_group_sharding()
    # By default the TP ranks share their inputs, which they first move to their GPU.
    on_gpu = {"get_device": lambda: "gpu:0", "CUDAPlace": lambda _: paddle.CPUPlace()}
    patch(f"{FLEET}.utils.hybrid_parallel_util:paddle", lambda real: ModuleProxy(real, **on_gpu))


def _stub_basics() -> None:
    if not hasattr(paddle.distributed.ParallelEnv(), "_device_id"):
        paddle.distributed.ParallelEnv._device_id = 0
    # The flex checkpoint moves each shard "to the device" before it passes it on.
    patch("paddle:Tensor.cuda", lambda _: _stay_on_the_host)
    patch("paddle.device:synchronize", lambda _: lambda *_, **__: None)
    patch(f"{FLEET}:init", _with_what_gloo_has)
    collectives.install()
    _stub_fusion()


def _stub_identity() -> None:
    patch("paddle._C_ops:c_identity", lambda _: lambda tensor, *_: tensor.clone())


def _with_what_gloo_has(original: Callable[..., Any]) -> Callable[..., Any]:
    """Turn off partial sends and averaging: gloo lacks them, but a CUDA build asks for both."""

    def init(
        role_maker: Any = None,
        is_collective: bool = False,
        strategy: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        strategy = strategy or paddle.distributed.fleet.DistributedStrategy()
        strategy.pipeline_configs = {"enable_partial_send_recv": False}
        strategy.hybrid_configs["sharding_configs"].use_reduce_avg = False
        return original(role_maker, is_collective, strategy, *arguments, **options)

    return init


def _stay_on_the_host(tensor: Any, *_: object, **__: object) -> Any:
    unproven(COPIES)
    return tensor


def _copying_for_sharding(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make `cpu()` return a copy, as it does from a GPU, when a sharding stage calls it.

    Those stages free the original afterwards. Any other caller, such as a background save, gets
    Paddle's own `cpu()`.
    """

    def cpu(tensor: Any) -> Any:
        caller = sys._getframe(1).f_globals["__name__"]
        if not caller.startswith(SHARDING):
            return original(tensor)
        unproven(COPIES)
        return tensor.detach().clone()

    return cpu


def _stub_fusion() -> None:
    """Let fleet's fused buffers live on the host.

    It has no alignment for a CPU. A CUDA build also asks each buffer for a handle by which other
    processes could share it, and that raises unless the buffer is on a GPU.
    """
    module = f"{FLEET}.utils.tensor_fusion_helper"
    patch(f"{module}:get_current_device_type", lambda _: lambda: "gpu")
    patch(f"{module}:core", lambda real: ModuleProxy(real, is_compiled_with_cuda=lambda: False))


def _stub_streams() -> None:
    """Stub the stream events with which DualPipeV overlaps work. A CPU runs that work in turn."""
    module = f"{FLEET}.meta_parallel.dualpipev"
    no_stream = SimpleNamespace(stream_base=None)
    patch(
        f"{module}:deep_ep", lambda _: SimpleNamespace(get_event_from_custom_stream=lambda _: None)
    )
    patch("paddle.device:current_stream", lambda _: lambda *_: no_stream)
    core.ProcessGroupGloo.get_stream = lambda *_: None


def _stub_group_sharding() -> None:
    """Tell group sharding that it runs on "gpu:0", and make every move to that device a no-op.

    Its modules refuse a device named "cpu", and parse the device's name for an index.
    """

    def on_gpu(module: Any) -> ModuleProxy:
        device = ModuleProxy(module.device, get_device=lambda: "gpu:0")
        return ModuleProxy(module, get_device=lambda: "gpu:0", device=device)

    def with_cuda(module: Any) -> ModuleProxy:
        return ModuleProxy(module, is_compiled_with_cuda=lambda: True)

    def stay(_original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *_, **__: nullcontext()

    patch("paddle:Tensor.cpu", _copying_for_sharding)
    patch("paddle.distributed.sharding.group_sharded:paddle", on_gpu)
    for stage in ("group_sharded_optimizer_stage2", "group_sharded_stage3"):
        patch(f"{SHARDING}.{stage}:paddle", on_gpu)
        patch(f"{SHARDING}.{stage}:core", with_cuda)
    for module in ("group_sharded_utils", "group_sharded_storage"):
        patch(f"{SHARDING}.{module}:device_guard", stay)
    patch(f"{SHARDING}.group_sharded_storage:cvt_to_device", lambda _: lambda tensor, *_: tensor)
