"""Protocols for the modules of a backend that import its framework. Each backend's `contract.py`
makes mypy check its modules against them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch
from sameloss.common.spec.device import Device
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.keys import Role
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Trainer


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


class RehearsalModule(Protocol):
    def rehearse(self) -> None:
        """Do the slow work of first use once, in a warm process that sees no device."""


class TransportModule(Protocol):
    ON_CPU: str  # the name of the transport between CPU ranks

    def join(self, context: RankContext) -> str:
        """Prepare this rank's process group, and return the name of its transport."""


class TrainerModule(Protocol):
    def build(self, context: RankContext, recipe: Recipe, random_seed: int) -> Trainer: ...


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


@dataclass
class OptimizerState:
    """What the probe finds in a user's optimizer."""

    parameters: list[Any]
    slots: list[tuple[Any, str, Any]]  # each is a parameter, the slot's name and its value
    rates: list[float]  # the learning rates
    counts: dict[str, set[str]]  # the values that count its updates, by their name
    settings: list[dict[str, Any]] = field(default_factory=list)


class ProbeModule(Protocol):
    """Reads the objects of a user's trainer, for `sameloss check`."""

    def role(self, kind: type) -> str | None:
        """Return "model", "optimizer", "scheduler", "scaler" or "generator"; "plain" for a class
        that holds none of those, such as a tensor's; or None."""

    def is_tensor(self, value: object) -> bool: ...

    def arrays(self, tensor: Any) -> Iterator[Array]:
        """Yield this rank's part as raw bits, in pieces. Each is valid only until the next."""

    def numbers(self, tensor: Any) -> list[float]: ...

    def sample(self, tensor: Any, count: int) -> list[float]: ...

    def local_shapes(self, tensor: Any) -> list[tuple[int, ...]]: ...

    def needs_gradient(self, tensor: Any) -> bool: ...

    def gradient(self, tensor: Any) -> Any: ...

    def layers(self, model: Any) -> dict[str, Any] | None:
        """Return its layers by name, itself under "", or None if it is not this framework's."""

    def has_tensors(self, model: Any) -> bool: ...

    def tensors(self, layer: Any) -> list[tuple[str, Role, Any]]:
        """List its own parameters and buffers, each with its name."""

    def optimizers(self, given: Any) -> list[Any]:
        """Return the framework's own optimizers inside any wrapper or container."""

    def optimizer(self, optimizer: Any) -> OptimizerState: ...

    def is_global(self, generator: Any) -> bool: ...

    def generators(self) -> dict[str, bytes]: ...

    def rank_and_world(self) -> tuple[int, int] | None:
        """Return the rank and the world size, or None if there is no process group."""


class Listener(Protocol):
    """What the hooks in a user's trainer report to."""

    def optimizer_is_built(self) -> None: ...

    def loader_starts(self) -> None: ...

    def loader_seed_starts(self) -> None:
        """A data loader is about to draw the seed of its workers, whether it has any or not."""

    def loader_seed_ends(self) -> None: ...

    def forward(self, layer: Any, inputs: Any, training: bool, autocast: str | None) -> None: ...

    def backward(self, loss: Any) -> None: ...

    def backward_ends(self) -> None: ...

    def update_starts(self, optimizer: Any) -> None: ...

    def update_ends(self) -> None: ...

    def warm_up_ends(self) -> None:
        """A backward pass is captured in a graph. The passes before it only prepared for that."""


class HooksModule(Protocol):
    def install(self, listener: Callable[[], Listener]) -> None:
        """Hook the framework. `listener` gives that of the calling process."""
