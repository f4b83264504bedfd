"""What the suite needs to know of a framework without importing it.

A framework `name` is the package `sameloss.<name>_cases`, with these modules:

    backend    BACKEND, an instance of the class below
    reader     its native checkpoints, read without the framework
    device     version(), built_for_gpu(), gpu_names(), warm_up()
    rehearsal  rehearse(), which warm_up() calls where that touches no device
    transport  join(place), which prepares the process group and names the transport; ON_CPU
    trainer    build(place, recipe, random_seed): a `Trainer`
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sameloss.common.errors import require_choice
from sameloss.common.phase import Phase

FRAMEWORKS = ("torch", "paddle")


@dataclass(frozen=True)
class PipelineSchedule:
    """`runs` is the framework's class. The last two fields are the smallest shape it takes."""

    runs: str
    chunks: int = 1
    v_shaped: bool = False
    stages: int = 2
    micro_batches_per_stage: int = 1


@dataclass(frozen=True)
class Sharding:
    """A way to shard over data-parallel ranks. `hybrid`: it also works beside TP and PP."""

    runs: str
    hybrid: bool = False
    decay_groups: bool = True


class Backend(ABC):
    name: str
    rank_variable: str  # where the stock launcher leaves the rank
    schedules: Mapping[str, PipelineSchedule]
    shardings: Mapping[str, Sharding]
    full_sharding: str
    cpu_precisions: tuple[str, ...]
    cpu_precision_gap: str = ""

    @abstractmethod
    def stock_launcher(
        self, world: int, folder: Path, gpu: bool
    ) -> tuple[list[str], dict[str, str]]:
        """Python's arguments up to the script, and the environment, to start `world` ranks."""

    @abstractmethod
    def needs(self, phase: Phase, gpu: bool) -> list[str]:
        """The APIs, as dotted names, that this phase uses and that some versions lack."""

    def obstacle(self, phase: Phase, device: str) -> str | None:
        """Why the phase cannot run on this kind of device, if it cannot."""
        layout, recipe = phase.layout, phase.recipe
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
                    f"{schedule.runs} needs {schedule.stages} or more stages, a multiple of "
                    f"{parts} layers and {needed} or more micro-batches"
                )
        if layout.sharding:
            sharding = self.shardings.get(layout.sharding)
            if sharding is None:
                known = ", ".join(self.shardings)
                return f"{self.name} has no sharding {layout.sharding!r}, only {known}"
            if not sharding.hybrid and layout.world > layout.dp:
                return f"{sharding.runs} does not combine with tensor or pipeline parallelism"
            if not sharding.decay_groups and not recipe.optimizer.decay_vectors:
                return f"{layout.sharding} has one weight decay for all: set decay_vectors=True"
        if device == "cpu" and recipe.precision not in self.cpu_precisions:
            return f"{recipe.precision} needs a GPU: {self.cpu_precision_gap}"
        return None

    def module(self, part: str) -> Any:
        return importlib.import_module(f"sameloss.{self.name}_cases.{part}")


def backend_for(framework: str | None) -> Backend:
    require_choice("the framework", framework, FRAMEWORKS)
    backend: Backend = importlib.import_module(f"sameloss.{framework}_cases.backend").BACKEND
    return backend
