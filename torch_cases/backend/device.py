"""Handles all that differs between a CPU and an accelerator in Torch."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _random

from sameloss.common.spec.device import Device
from sameloss.suite.backend.context import RankContext
from sameloss.torch_cases.backend import BACKEND

# What a rank would otherwise import for itself, some of it only on first use.
WARM_MODULES = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint._fsspec_filesystem",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization.config",
    "sameloss.torch_cases.backend.training.trainer",
)


def version() -> str:
    return str(torch.__version__)


def built_for_gpu() -> bool:
    return bool(torch.backends.cuda.is_built())


def visible_devices() -> list[Device]:
    """List the accelerators. This starts the driver; one too old for the build finds none."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not (module := torch.get_device_module(accelerator)).is_available():
        return []
    name = accelerator.type
    template = BACKEND.devices.get("rocm" if name == "cuda" and torch.version.hip else name)
    if template is None:
        collectives = dist.Backend.default_device_backend_map.get(name, "gloo")
        template = replace(
            BACKEND.devices["plug-in"], kind=name, type=name, collectives=collectives
        )
    return [_described(template, module, index) for index in range(module.device_count())]


def _described(template: Device, module: Any, index: int) -> Device:
    """Fill in a device's index, name and memory. A plug-in may not report the last two."""
    properties = getattr(module, "get_device_properties", lambda _: None)(index)
    name = getattr(properties, "name", template.kind)
    memory = getattr(properties, "total_memory", 0)
    return replace(template, index=index, name=str(name), memory=int(memory))


def try_out(device: Device) -> None:
    torch.ones(1, device=_torch_device(device)).item()


def device_of(context: RankContext) -> torch.device:
    return _torch_device(context.device)


def _torch_device(device: Device) -> torch.device:
    return torch.device("cpu") if device.is_cpu else torch.device(device.type, device.index)


def prepare(context: RankContext) -> None:
    torch.set_num_threads(1)
    if not context.device.is_cpu:
        torch.get_device_module(context.device.type).set_device(context.device.index)
        torch.use_deterministic_algorithms(True)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def random_state(context: RankContext) -> torch.Tensor:
    """The state of the generator that dropout uses."""
    return _generator(context).get_rng_state()


def set_random_state(context: RankContext, state: torch.Tensor) -> None:
    _generator(context).set_rng_state(state)


def start_tracker(context: RankContext, mesh: DeviceMesh, seed: int) -> None:
    """Start DTensor's tracker, which keeps its state in the device's generator.

    Left to start by itself, it would first copy rank 0's state to all ranks, over a loaded one.
    """
    if not context.device.is_cpu:
        _random.manual_seed(seed, mesh)


def _generator(context: RankContext) -> Any:
    """The module that holds the generator. An accelerator's module acts on the current device."""
    return torch if context.device.is_cpu else torch.get_device_module(context.device.type)
