"""What Torch keeps for a whole process. Reading it starts no device's driver."""

from typing import Any

import torch

from sameloss.suite.live.pieces import memory_of


def generators() -> dict[str, bytes]:
    states = {"Torch": torch.get_rng_state()}
    kind = _started_accelerator()
    if kind and hasattr(module := torch.get_device_module(kind), "get_rng_state"):
        name = "CUDA" if kind == "cuda" else kind
        for index in range(module.device_count()):
            if _is_in_use(module, index):
                states[f"{name}:{index}"] = module.get_rng_state(index)
    return {name: memory_of(state).tobytes() for name, state in states.items()}


def is_global(generator: Any) -> bool:
    defaults = (torch.default_generator, *torch.cuda.default_generators)
    return any(generator is each for each in defaults)


def tunes_kernels() -> bool:
    return bool(torch.cuda.is_initialized() and torch.backends.cudnn.benchmark)


def settings() -> dict[str, str]:
    found = {
        "framework": f"Torch {torch.__version__}",
        "device": _started_accelerator() or "cpu",
        "Torch's threads": str(torch.get_num_threads()),
        "Torch's instruction set": torch.backends.cpu.get_cpu_capability(),
    }
    if torch.cuda.is_initialized():
        found["device"] = torch.cuda.get_device_name()
        # Since 2.9, reading the old flag raises if the trainer has set the new one.
        matmul = torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None) or (matmul.allow_tf32 and "tf32")
        found["TF32 in matmuls"] = "on" if precision == "tf32" else "off"
    if torch.are_deterministic_algorithms_enabled():
        found["deterministic algorithms"] = "on"
    return found


def rank_and_world() -> tuple[int, int] | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def is_capturing() -> bool:
    """Whether kernels are being recorded for a CUDA graph, or for another accelerator's."""
    if not (kind := _started_accelerator()):
        return False
    module = torch.get_device_module(kind)
    return hasattr(module, "is_current_stream_capturing") and module.is_current_stream_capturing()


def _started_accelerator() -> str | None:
    """The kind of accelerator whose driver the trainer has started. Asking more would start it."""
    if torch.cuda.is_initialized():
        return "cuda"
    device = torch.accelerator.current_accelerator()
    is_started = device and getattr(torch.get_device_module(device), "is_initialized", bool)()
    return device.type if is_started else None


def _is_in_use(module: Any, index: int) -> bool:
    """The current device does not tell: `to("cuda:1")` leaves it as it is.

    An idle device is left out, since a right resume need not restore its generator.
    """
    if module is torch.cuda:  # whose memory may come from an allocator that keeps no figures
        return bool(torch._C._cuda_hasPrimaryContext(index))
    if hasattr(module, "memory_reserved"):
        return bool(module.memory_reserved(index))
    return bool(index == module.current_device())
