"""Where a rank computes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """One device, as a framework reports it.

    `kind` is what `--device` and the results call it, and `type` is the framework's own word:
    Torch calls a `gpu` "cuda", on ROCm too. `index` counts the devices that the user left
    visible. A process sees none of them if the variable `visibility` is set to `hidden`.
    """

    kind: str
    type: str
    collectives: str
    visibility: str = ""
    hidden: str = ""
    index: int = 0
    name: str = ""
    memory: int = 0  # in bytes, or 0 if the framework does not say

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"


CPU = Device("cpu", "cpu", "gloo")


def names_of(devices: Iterable[Device]) -> str:
    """As in "8 x NVIDIA H100"."""
    return ", ".join(f"{n} x {name}" for name, n in Counter(d.name for d in devices).items())
