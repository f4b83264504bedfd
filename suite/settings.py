"""How a run is set up. Each option of `sameloss run` is also a variable, such as SAMELOSS_TIER."""

from __future__ import annotations

import math
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sameloss.common.errors import UsageError, require, require_choice
from sameloss.common.spec.recipe import MAX_SEED
from sameloss.common.spec.scenario import TIERS
from sameloss.suite.backend import FRAMEWORK_OF, FRAMEWORKS

LAUNCHERS = ("fork", "stock", "slurm")


def word(text: str) -> str:
    return text.strip().lower()


def require_kind(text: str) -> str:
    """Check the spelling of a kind of device. Only the frameworks know which kinds there are."""
    require(re.fullmatch(r"[a-z]\w*", text), f"{text!r} is no kind of device, such as gpu or npu")
    require(text not in ("cuda", "rocm", "hip"), f"write gpu for {text}")
    return text


def _switch(text: str) -> bool:
    require_choice("its value", word(text), ("1", "true", "yes", "0", "false", "no"))
    return word(text) in ("1", "true", "yes")


_READERS: dict[str, Callable[[str], Any]] = {
    "tier": word,
    "framework": word,
    "device": word,
    "share_devices": _switch,
    "no_workarounds": _switch,
    "fail_on_skip": _switch,
    "launcher": word,
    "out": Path,
    "seed": int,
    "jobs": int,
    "timeout": float,
    "expectations": Path,
    "torch_python": str,
    "paddle_python": str,
    "paddleformers_python": str,
}


@dataclass(frozen=True)
class Settings:
    tier: str = "full"
    framework: str | None = None
    device: str = "auto"
    launcher: str = "fork"
    out: Path | None = None
    seed: int | None = None
    jobs: int | None = None
    timeout: float = 300.0
    expectations: Path | None = None
    torch_python: str | None = None
    paddle_python: str | None = None
    paddleformers_python: str | None = None
    share_devices: bool = False
    no_workarounds: bool = False
    fail_on_skip: bool = False

    def __post_init__(self) -> None:
        require_choice("the tier", self.tier, TIERS)
        require_kind(self.device)
        require_choice("the launcher", self.launcher, LAUNCHERS)
        require_choice("the framework", self.framework or FRAMEWORKS[0], FRAMEWORKS)
        require(0 <= (self.seed or 0) <= MAX_SEED, f"the seed must be from 0 to {MAX_SEED}")
        require(self.jobs is None or self.jobs > 0, "the number of jobs must be 1 or more")
        require(0 < self.timeout < math.inf, "the timeout must be a number of seconds above 0")
        require(self.timeout <= 1e7, "the timeout must be at most 1e7 seconds")

    @classmethod
    def from_environment(cls, **given: Any) -> Settings:
        """Read the SAMELOSS_ variables. A `given` value that is not None overrides its variable."""
        values: dict[str, Any] = {name: given.get(name) for name in _READERS}
        for name, read in _READERS.items():
            variable = f"SAMELOSS_{name.upper()}"
            if values[name] is None and (text := os.environ.get(variable, "").strip()):
                try:
                    values[name] = read(text)
                    cls(**{name: values[name]})
                except UsageError as error:
                    raise UsageError(f"{variable}: {error}") from None
                except ValueError:
                    raise UsageError(f"{variable} must be a number, not {text!r}") from None
        return cls(**{name: value for name, value in values.items() if value is not None})

    def chosen_python(self, package: str) -> str | None:
        chosen: str | None = getattr(self, f"{package}_python", None)
        return chosen

    def python(self, package: str) -> str:
        """The interpreter that has a package. By default, a library's is its framework's."""
        name = package if self.chosen_python(package) else FRAMEWORK_OF[package]
        chosen = self.chosen_python(name) or sys.executable
        found = shutil.which(os.path.expanduser(chosen))
        require(found, f"--{name}-python: {chosen} is no program that can be run")
        return os.path.abspath(str(found))  # not resolved: a virtual environment's is a link
