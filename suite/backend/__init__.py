"""What the suite needs to know of a framework without importing it.

The package `sameloss.<framework>_cases.backend` has `BACKEND`, an instance of the class below.
`parts` lists its other modules. Those import the framework, so they are loaded only when needed.
"""

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import cast

from sameloss.common.errors import require_choice
from sameloss.common.models.published import BY_TYPE
from sameloss.common.spec.device import Device
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import LIBRARIES, Phase
from sameloss.suite.backend import parts
from sameloss.suite.live.reader import Reader

FRAMEWORKS = ("torch", "paddle")
# The framework of each package that ranks can run on.
FRAMEWORK_OF = {name: name for name in FRAMEWORKS} | LIBRARIES
AXIS_WORDS = {"tp": "tensor", "pp": "pipeline", "ep": "expert", "cp": "context"}


@dataclass(frozen=True)
class PipelineSchedule:
    """A pipeline schedule that a framework offers, and the smallest shape that it accepts."""

    class_name: str  # the framework's class that implements it
    chunks: int = 1  # the parts of the model on each stage
    v_shaped: bool = False
    stages: int = 2  # the minimum
    micro_batches_per_stage: int = 1  # the minimum


@dataclass(frozen=True)
class Sharding:
    """A way to shard the training state over data-parallel ranks."""

    class_name: str  # the framework's class that implements it
    combines: tuple[str, ...] = ()  # the other axes that it works with, such as "pp"
    decay_groups: bool = True  # whether parameters may have different weight decays
    ranks: int = 2  # the fewest on which all of it is at work


class Backend(ABC):
    """Describes one framework, and loads the modules that import it when they are needed."""

    name: str
    distributions: tuple[str, ...]  # its names for pip
    oldest: str  # the oldest version on which the full tier has run
    source: str  # how to get a newer one
    devices: Mapping[str, Device]  # what is known of each type without asking the framework
    rank_variable: str  # the variable in which the framework's own launcher gives the rank
    schedules: Mapping[str, PipelineSchedule]
    shardings: Mapping[str, Sharding]
    full_sharding: str
    multi_tensor: Mapping[str, tuple[str, ...]]  # the optimizers that have `foreach` and `fused`
    workarounds: tuple[str, ...]  # the `test_known` scenarios whose bugs have a workaround
    library_needs: tuple[str, ...]  # the APIs without which its library's models are skipped
    cpu_precisions: tuple[str, ...]
    cpu_precision_gap: str = ""

    @abstractmethod
    def stock_launcher(
        self, world: int, folder: Path, devices: Sequence[Device]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the Python arguments before the script, and the environment, for `world` ranks."""

    @abstractmethod
    def needs(self, phase: Phase, device: Device) -> list[str]:
        """The APIs, as dotted names, that this phase uses and that some versions lack."""

    def supports(self, version: str) -> bool:
        """Whether the version is new enough. Paddle's development build, 0.0.0, is the newest."""
        release, oldest = ([*map(int, re.findall(r"\d+", v)[:3])] for v in (version, self.oldest))
        return not any(release) or release >= oldest

    def without_devices(self) -> dict[str, str]:
        """The variables under which the framework sees only the CPU."""
        return {each.visibility: each.hidden for each in self.devices.values()}

    def obstacle(self, phase: Phase, device: str) -> str | None:
        """Why the phase cannot run on this kind of device, if it cannot."""
        layout, recipe = phase.layout, phase.recipe
        # Here, since a trainer under `check` imports this module and needs no reader of files.
        from sameloss.common.checkpoint import huggingface

        if reason := huggingface.obstacle(phase):
            return reason
        schedule = self.schedules.get(layout.schedule)
        if schedule is None:
            return (
                f"{self.name} has no schedule {layout.schedule!r}, only {', '.join(self.schedules)}"
            )
        if layout.pp > 1 and phase.trains:
            parts, needed = (
                layout.pp * schedule.chunks,
                layout.pp * schedule.micro_batches_per_stage,
            )
            if (
                layout.pp < schedule.stages
                or (schedule.chunks > 1 and recipe.model.layers % parts)
                or recipe.data.micro_batches(layout.dp) < needed
            ):
                return (
                    f"{schedule.class_name} needs {schedule.stages} or more stages, a multiple of "
                    f"{parts} layers and {needed} or more micro-batches"
                )
        if layout.sharding:
            sharding = self.shardings.get(layout.sharding)
            if sharding is None:
                known = ", ".join(self.shardings)
                return f"{self.name} has no sharding {layout.sharding!r}, only {known}"
            refused = [a for a in AXIS_WORDS if a not in sharding.combines]
            for axis in (a for a in refused if layout.sizes[a] > 1):
                is_both = axis in ("tp", "pp") and {"tp", "pp"} <= set(refused)
                words = "tensor or pipeline" if is_both else AXIS_WORDS[axis]
                return f"{sharding.class_name} does not combine with {words} parallelism"
            if not sharding.decay_groups and not recipe.optimizer.decay_vectors:
                return f"{layout.sharding} has one weight decay for all: set decay_vectors=True"
        optimizer = recipe.optimizer
        name = "momentum" if optimizer.kind == "sgd" and optimizer.momentum else optimizer.kind
        offered = self.multi_tensor.get(optimizer.implementation, ())
        if optimizer.implementation not in ("default", "loop") and name not in offered:
            return f"{self.name} has no {optimizer.implementation} implementation of {name}"
        if device == "cpu" and recipe.precision not in self.cpu_precisions:
            return f"{recipe.precision} needs a GPU: {self.cpu_precision_gap}"
        return None

    def classes_asked_for(self, layout: Layout) -> dict[str, str]:
        """The classes that this layout must really run, keyed as in `Trainer.facts`."""
        asked = {"schedule": self.schedules[layout.schedule].class_name} if layout.pp > 1 else {}
        return asked | (
            {"sharding": self.shardings[layout.sharding].class_name} if layout.sharding else {}
        )

    def remarks(self, phase: Phase) -> list[str]:
        """What a result must say of how this framework reads the phase's layout."""
        return []

    def warm_up(self, package: str) -> None:
        """Import what the ranks that run on a library need, once, before they are forked."""
        self.library_module().warm_up(list(BY_TYPE))

    def bridge(self, folder: Path) -> str:
        """Let a user's trainer run without the GPU that it was written for. Its ranks share the
        folder. Return the name of the transport, or "" if nothing was changed."""
        return ""

    def needs_bridge(self, output: str) -> bool:
        """Whether a failed trainer's output shows a lack that `bridge` makes up for."""
        return False

    def reader(self) -> Reader:
        return cast(Reader, self._module("live.reader").READER)

    def device_module(self) -> parts.DeviceModule:
        return cast(parts.DeviceModule, self._module("device"))

    def export_module(self) -> parts.ExportModule:
        return cast(parts.ExportModule, self._module("training.export"))

    def loader_module(self) -> parts.LoaderModule:
        return cast(parts.LoaderModule, self._module("training.loader"))

    def library_module(self) -> parts.LibraryModule:
        return cast(parts.LibraryModule, self._module("library.trainer"))

    def referee_module(self) -> parts.RefereeModule:
        return cast(parts.RefereeModule, self._module("library.referee"))

    def trainer_module(self) -> parts.TrainerModule:
        return cast(parts.TrainerModule, self._module("training.trainer"))

    def transport_module(self) -> parts.TransportModule:
        return cast(parts.TransportModule, self._module("transport"))

    def _module(self, name: str) -> ModuleType:
        return importlib.import_module(f"sameloss.{self.name}_cases.backend.{name}")


def backend_for(framework: str | None) -> Backend:
    require_choice("the framework", framework, FRAMEWORKS)
    backend: Backend = importlib.import_module(f"sameloss.{framework}_cases.backend").BACKEND
    return backend
