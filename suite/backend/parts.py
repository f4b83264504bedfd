"""Protocols for the modules of a backend that import its framework. Each backend's `contract.py`
makes mypy check its modules against them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch
from sameloss.common.recording.journal import Journal
from sameloss.common.spec.device import Device
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import LibraryTrainer, Trainer


class DeviceModule(Protocol):
    """Asks the framework what it is, and which devices it has."""

    @property
    def WARM_MODULES(self) -> Sequence[str]:  # noqa: N802
        """What to import once, before ranks are forked."""

    def version(self) -> str: ...

    def built_for_gpu(self) -> bool: ...

    def visible_devices(self) -> list[Device]: ...

    def try_out(self, device: Device) -> None:
        """Run a small computation on the device, and raise if it does not work."""


class TransportModule(Protocol):
    ON_CPU: str  # the name of the transport between CPU ranks

    def join(self, context: RankContext) -> str:
        """Prepare this rank's process group, and return the name of its transport."""


class TrainerModule(Protocol):
    def build(self, context: RankContext, recipe: Recipe, random_seed: int) -> Trainer: ...

    def rehearse(self) -> None:
        """Do the slow work of first use once, in a warm process that sees no device."""


class LibraryModule(Protocol):
    """Trains the models of the framework's library."""

    def build(self, context: RankContext, recipe: Recipe, published: Path) -> LibraryTrainer: ...

    def warm_up(self, families: list[str]) -> None:
        """Import what these families need once, before ranks are forked."""


class RefereeModule(Protocol):
    """Runs the action `Publish`. Only Torch's backend has one."""

    def publish(self, context: RankContext, recipe: Recipe, journal: Journal) -> None: ...


class ExportModule(Protocol):
    """Moves a trainer's weights to and from Hugging Face safetensors, by the framework's route."""

    def save(self, trainer: Any, folder: Path) -> None: ...

    def load(self, trainer: Any, folder: Path) -> None: ...


class Loader(Protocol):
    """The framework's own data loader on one rank, over the recipe's training samples."""

    def next_batch(self) -> Batch:
        """This replica's share of the next batch."""

    def save(self, folder: Path) -> None:
        """Add the loader's state to a checkpoint."""

    def load(self, folder: Path, manifest: Manifest) -> None: ...

    def close(self) -> None: ...


class LoaderModule(Protocol):
    def build(self, context: RankContext, recipe: Recipe) -> Loader: ...
