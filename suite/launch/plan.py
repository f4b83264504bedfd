"""What the runner hands to a phase's processes, and what it gets back. Both go by file."""

from __future__ import annotations

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sameloss.common.spec.device import CPU, Device
from sameloss.common.spec.phase import Phase


@dataclass(frozen=True)
class LaunchPlan:
    """`plant` is a `module:function` that breaks a rank, and then any arguments of it.

    The ranks of a node take `devices` in turn. A job that has none yet is written again once they
    are free, and its ranks can import their framework meanwhile.
    """

    phase: Phase
    launcher: str
    timeout: float
    devices: tuple[Device, ...] = (CPU,)
    plant: str | None = None
    forked: bool = True
    share_devices: bool = False
    workarounds: bool = True

    def write(self, folder: Path) -> None:
        (folder / ".job.pickle").write_bytes(pickle.dumps(self, protocol=4))
        (folder / ".job.pickle").rename(folder / "job.pickle")

    @staticmethod
    def read(folder: Path) -> LaunchPlan:
        # The runner wrote this file moments ago, in a folder that only its user can open.
        plan: LaunchPlan = pickle.loads((folder / "job.pickle").read_bytes())
        return plan


class Outcome(NamedTuple):
    """How a phase ended: `done`, `skip`, `error`, `timeout` or `crash`."""

    status: str
    message: str = ""

    def write(self, folder: Path) -> None:
        (folder / "outcome.json").write_text(json.dumps(self))

    @classmethod
    def read(cls, folder: Path) -> Outcome:
        try:
            return cls(*json.loads((folder / "outcome.json").read_text()))
        except (FileNotFoundError, ValueError):
            return cls("crash", "The process that watches the ranks was killed.")
