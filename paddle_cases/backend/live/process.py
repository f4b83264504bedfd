"""What Paddle keeps for a whole process. Reading it starts no device's driver."""

import sys
from typing import Any

import paddle
from paddle.base import core

TRACKER = "paddle.distributed.fleet.layers.mpu.random"
TUNING = ("FLAGS_cudnn_exhaustive_search", "FLAGS_use_autotune")
MAX_DEVICES = 16  # Paddle keeps figures of memory for no more


def generators() -> dict[str, bytes]:
    # An idle device is left out, since a right resume need not restore its generator. Unlike a
    # count of the devices, these figures start no driver.
    used = [n for n in range(MAX_DEVICES) if core.device_memory_stat_peak_value("Reserved", n)]
    states = {"Paddle": core.default_cpu_generator().get_state()}
    for index in used:
        kind, generator = _generator_of_device(index)
        states[f"Paddle {kind}:{index}"] = generator.get_state()
    module = sys.modules.get(TRACKER)  # noqa: TID251 (never import a new one)
    if module and (tracker := module.get_rng_state_tracker()).states_:
        for name, by_device in tracker.get_states_tracker().items():
            if paddle.get_device() == "cpu":
                states[f"fleet's {name}"] = by_device[0]
            else:
                states |= {f"fleet's {name}:{index}": by_device[index] for index in used}
    return {name: generator_bytes(state) for name, state in states.items()}


def is_global(generator: Any) -> bool:
    return False  # Paddle has no generator objects


def tunes_kernels() -> bool:
    flags = paddle.base.framework._global_flags()
    return any(name in flags and flags[name] for name in TUNING)


def settings() -> dict[str, str]:
    kind = paddle.get_device().partition(":")[0]
    device = paddle.device.cuda.get_device_name() if kind == "gpu" else kind
    return {"framework": f"Paddle {paddle.__version__}", "device": device}


def rank_and_world() -> tuple[int, int] | None:
    distributed = paddle.distributed
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph."""
    return bool(core.is_cuda_graph_capturing())


def _generator_of_device(index: int) -> tuple[str, Any]:
    """The kind of accelerator that this Paddle has, and the generator of one of them."""
    if plug_ins := core.get_all_custom_device_type():
        place = paddle.CustomPlace(plug_ins[0], index)
        return plug_ins[0], core.default_custom_device_generator(place)
    if paddle.is_compiled_with_xpu():
        return "XPU", core.default_xpu_generator(index)
    return "CUDA", core.default_cuda_generator(index)


def generator_bytes(state: Any) -> bytes:
    """Spell a generator's state without the number of its device."""
    _, seed, offset, *engines = state.__getstate__()
    return repr([seed, offset]).encode() + b"".join(map(bytes, engines))
