"""Handles all that differs between a CPU and an accelerator in Paddle, except the transport."""

import importlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

import paddle
from paddle.base import core

from sameloss.common.spec.device import Device
from sameloss.common.state.dtypes import HALVES, PRECISIONS
from sameloss.paddle_cases.backend import BACKEND
from sameloss.paddle_cases.backend.live.process import generator_bytes
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Unsupported

# What a rank would otherwise import for itself, some of it only on first use.
WARM_MODULES = (
    "paddle.distributed.auto_parallel.fully_shard_fusion",
    "paddle.distributed.fleet",
    "paddle.optimizer.fusion_utils",
    "sameloss.paddle_cases.backend.training.trainer",
)
TYPES = {name: dtype for name, dtype in PRECISIONS.items() if dtype in HALVES}


def version() -> str:
    release = str(paddle.__version__)
    return f"{release}+{paddle.version.commit[:7]}" if release == "0.0.0" else release  # a nightly


def built_for_gpu() -> bool:
    return bool(paddle.is_compiled_with_cuda())


def visible_devices() -> list[Device]:
    """List the devices that fleet would use: the first plug-in's, or else the build's own kind."""
    if plug_ins := paddle.device.get_all_custom_device_type():
        template = replace(BACKEND.devices["plug-in"], kind=plug_ins[0].lower(), type=plug_ins[0])
        count = core.get_custom_device_count(template.type)
    elif paddle.is_compiled_with_cuda():
        template = BACKEND.devices["rocm" if paddle.is_compiled_with_rocm() else "cuda"]
        count = core.get_cuda_device_count()
    elif paddle.is_compiled_with_xpu():
        template, count = BACKEND.devices["xpu"], core.get_xpu_device_count()
    else:
        return []
    return [
        _described(replace(template, index=index, name=template.kind)) for index in range(count)
    ]


def _described(device: Device) -> Device:
    with suppress(Exception):  # an XPU or a plug-in need not tell its name or its memory
        module = paddle.device.cuda if device.kind == "gpu" else paddle.device
        properties = module.get_device_properties(_paddle_name(device))
        return replace(device, name=properties.name or device.kind, memory=properties.total_memory)
    return device


def try_out(device: Device) -> None:
    paddle.set_device(_paddle_name(device))
    paddle.ones([1]).item()


def _paddle_name(device: Device) -> str:
    return "cpu" if device.is_cpu else f"{device.type}:{device.index}"


def prepare(context: RankContext) -> None:
    paddle.set_device(_paddle_name(context.device))
    if context.device.kind == "gpu":
        paddle.set_flags({"FLAGS_cudnn_deterministic": True, "FLAGS_embedding_deterministic": 1})
        if not paddle.is_compiled_with_rocm():  # TF32
            core.set_cublas_switch(False)
            core.set_cudnn_switch(False)


def require_precision(context: RankContext, precision: str) -> None:
    """Raise Unsupported if the device lacks the precision, since `paddle.amp` would use fp32."""
    device, amp = context.device, importlib.import_module("paddle.amp.auto_cast")
    if device.kind == "gpu" and not paddle.is_compiled_with_rocm():
        needed = {"bf16": 8, "fp16": 7}[precision]
        major, minor = paddle.device.cuda.get_device_capability()
        if major < needed:
            raise Unsupported(
                f"Paddle's {precision} needs compute capability {needed}.0, "
                f"and this GPU has {major}.{minor}"
            )
    elif device.kind not in ("cpu", "gpu"):
        device_kind = "xpu" if device.kind == "xpu" else "custom_device"
        check_name = f"_is_{device_kind}_{TYPES[precision]}_supported"
        if not getattr(amp, check_name, lambda: True)():
            raise Unsupported(f"paddle.amp allows no {precision} on {device.kind} ({check_name})")


def generator_state(context: RankContext) -> Any:
    """The state of the generator that dropout uses. Paddle has one for each visible device."""
    return paddle.get_rng_state()[context.device.index]


def set_generator_state(context: RankContext, state: Any) -> None:
    """Restore the generator on this rank's device, which may differ from the one at the save."""
    states = paddle.get_rng_state()
    states[context.device.index] = state
    paddle.set_rng_state(states)


def random_state(context: RankContext) -> bytes:
    return generator_bytes(generator_state(context))
