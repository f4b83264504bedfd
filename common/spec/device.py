"""Where a rank computes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """One device, as a framework reports it."""

    kind: str  # the name that `--device` and the results use, such as "gpu"
    type: str  # the framework's own name: Torch calls a GPU "cuda", on ROCm too
    collectives: str  # the communication backend, such as "nccl"
    visibility: str = ""  # the environment variable that controls which devices a process sees
    hidden: str = ""  # the value of that variable that hides all of them
    index: int = 0  # counts only the devices that the user left visible
    name: str = ""
    memory: int = 0  # in bytes, or 0 if the framework does not say

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"


CPU = Device("cpu", "cpu", "gloo")


def names_of(devices: Iterable[Device]) -> str:
    """Summarise the devices, as in "8 x NVIDIA H100"."""
    return ", ".join(f"{n} x {name}" for name, n in Counter(d.name for d in devices).items())
