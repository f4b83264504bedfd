"""`torch.testdevice`, the test device's module. Torch loads it by its entry point."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import _testdevice
import torch

device_count, current_device = _testdevice.device_count, _testdevice.current_device
sent_to_host = _testdevice.sent_to_host  # the bytes so far, and in how many copies
# Without this, recomputation does not restore the device's generator.
_initialized = True
_capturing = False
_autocast = torch.library.Library("_", "IMPL")


def register():
    _autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # it casts nothing
    torch.utils.rename_privateuse1_backend("testdevice")
    torch._register_device_module("testdevice", sys.modules[__name__])
    torch.distributed.Backend.register_backend("testccl", _collectives, devices=["testdevice"])


def _collectives(store, rank, size, _timeout):
    if rank == 0:
        store.set("group", _testdevice.new_group())
    return _testdevice.collectives(store.get("group").decode(), rank, size)


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def set_device(device):
    _testdevice.set_device(_index(device))


def device(chosen):
    return torch.accelerator.device_index(_index(chosen))


def get_device_properties(_device=None):
    return SimpleNamespace(name=_testdevice.NAME, total_memory=_testdevice.memory())


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def memory_reserved(device=None):
    return _testdevice.reserved(_index(device))


@contextmanager
def capture():
    """Refuses a read of a generator, as a CUDA graph's capture does. The kernels still run."""
    global _capturing
    _capturing = True
    try:
        yield
    finally:
        _capturing = False


def is_current_stream_capturing():
    return _capturing


def get_rng_state(device=None):
    if _capturing:
        raise RuntimeError("A generator cannot be read during a capture")
    return _testdevice.generator(_index(device)).clone().view(torch.uint8)


def set_rng_state(state, device=None):
    _testdevice.generator(_index(device)).copy_(state.view(torch.int64))


def manual_seed_all(seed):
    for index in range(device_count()):
        _testdevice.generator(index).copy_(torch.tensor([seed % 2**63, 0]))


def _is_in_bad_fork():
    return False


def Stream(device=None, priority=0):  # noqa: N802
    return torch.Stream(torch.device("testdevice", _index(device)), priority=priority)


def Event(**options):  # noqa: N802
    return torch.Event("testdevice", **options)


current_stream = Stream


def stream(_stream):
    return nullcontext()


def synchronize(_device=None):
    pass
