"""What the runner hands to a phase's processes, and what it gets back. Both go by file."""

from __future__ import annotations

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sameloss.common.drafts import write_whole
from sameloss.common.spec.device import CPU, Device
from sameloss.common.spec.phase import Phase


@dataclass(frozen=True)
class LaunchPlan:
    """Tells the supervisor and the ranks how to run one phase.

    If no devices are free yet, the plan is first written without any, so that its ranks can already
    import their framework. It is written again once it has devices.
    """

    phase: Phase
    launcher: str
    timeout: float
    devices: tuple[Device, ...] = (CPU,)  # the ranks of a node take them in turn
    plant: str | None = None  # a `module:function` that plants a fault, then its arguments
    forked: bool = True
    share_devices: bool = False
    workarounds: bool = True

    def write(self, folder: Path) -> None:
        write_whole({folder / "plan.pickle": pickle.dumps(self, protocol=4)})

    @staticmethod
    def read(folder: Path) -> LaunchPlan:
        # The runner wrote this file moments ago, in a folder that only its user can open.
        plan: LaunchPlan = pickle.loads((folder / "plan.pickle").read_bytes())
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
