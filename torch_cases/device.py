"""All that differs between a CPU and a GPU."""

import importlib
from contextlib import suppress

import torch

from sameloss.suite.worker.place import Place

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
    "sameloss.torch_cases.trainer",
)


def version() -> str:
    return str(torch.__version__)


def built_for_gpu() -> bool:
    return bool(torch.backends.cuda.is_built())


def gpu_names() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # as with an old driver
    return [torch.cuda.get_device_name(index) for index in range(count)]


def warm_up() -> None:
    for name in WARM_MODULES:
        with suppress(ImportError):  # a rank that needs it will say so
            importlib.import_module(name)
    with suppress(Exception):  # it only saves time, and another version may lack what it uses
        # An optimizer's step asks about the accelerator, and that may start its driver.
        if not built_for_gpu() and torch.accelerator.current_accelerator() is None:
            importlib.import_module("sameloss.torch_cases.rehearsal").rehearse()


def device_of(place: Place) -> torch.device:
    return torch.device("cpu") if place.gpu is None else torch.device("cuda", place.gpu)


def prepare(place: Place) -> None:
    torch.set_num_threads(1)
    if place.gpu is not None:
        torch.cuda.set_device(place.gpu)
        torch.use_deterministic_algorithms(True)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def random_state(place: Place) -> torch.Tensor:
    """Of the generator that dropout draws from."""
    return torch.get_rng_state() if place.gpu is None else torch.cuda.get_rng_state()


def set_random_state(place: Place, state: torch.Tensor) -> None:
    (torch.set_rng_state if place.gpu is None else torch.cuda.set_rng_state)(state)
