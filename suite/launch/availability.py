"""What a warm process reports about its framework. This needs neither that nor NumPy."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sameloss.common.spec.device import Device


@dataclass(frozen=True)
class Findings:
    """Describes an installed framework. If it cannot be used, `missing`, `outdated` or `broken`
    holds the reason."""

    version: str = ""  # the framework's
    python: str = ""
    cpu_transport: str = ""
    gpu_build: bool = False
    devices: Sequence[Device] = ()
    forks: bool = True  # whether a forked rank can use the devices
    missing: str = ""
    outdated: str = ""
    broken: str = ""
    library_version: str = ""
    lacks: str = ""  # the package that is missing: a library, or its framework

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Findings":
        return cls(**{**fields, "devices": tuple(Device(**each) for each in fields["devices"])})


HOW_TO_GET = {
    "transformers": ": `pip install transformers accelerate` adds it",
    "torchao": ": `pip install torchao` adds it",
    "paddleformers": ": `./run_all.sh --with-libraries` sets it up, or give --paddleformers-python",
}


def not_installed(framework: str, package: str) -> Findings | None:
    for name in (framework, package):
        if (spec := importlib.util.find_spec(name)) is None or spec.origin is None:
            hint = HOW_TO_GET.get(name, "")
            return Findings(
                missing=f"{name} is not installed for {sys.executable}{hint}", lacks=name
            )
    if importlib.util.find_spec("numpy") is None:
        return Findings(broken=f"{sys.executable} has {framework}, but needs NumPy as well")
    return None
