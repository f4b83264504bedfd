"""All that the loop asks of a framework."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch
from sameloss.common.recording.shards import Shard
from sameloss.common.spec.phase import Save


class Unsupported(Exception):
    """The device lacks what the phase needs, so its case skips."""


class Stepped(NamedTuple):
    """`loss` is None off the last stage. The gradients are this rank's, from before clipping.

    `settings` are the optimizer's hyperparameters that a load can overwrite, by canonical key.
    """

    loss: float | None
    rate: float
    gradients: list[Shard]
    settings: Mapping[str, object] = {}


class Saving(NamedTuple):
    """The native format in use, and a call that returns once this rank's files are written."""

    kind: str
    wait: Callable[[], object] = lambda: None


class Trainer(Protocol):
    """Every rank makes the same calls in the same order. A batch is its replica's share."""

    facts: dict[str, str]  # the schedule, sharding and precision that really ran

    def train(self, batch: Batch) -> Stepped: ...

    def evaluate(self, batch: Batch) -> Array | None:
        """The logits, on the last stage."""

    def generate(self, prompt: list[int], end: int | None) -> list[int]: ...

    def tensors(self) -> Iterable[Shard]:
        """This rank's parameters and optimizer state, read from the live objects."""

    def scalars(self) -> dict[str, float]:
        """The scheduler's and the loss scaler's state, under canonical keys."""

    def random_state(self) -> bytes: ...

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take this rank's part of whole, canonical state. What is not given stays as it is."""

    def save(self, folder: Path, request: Save) -> Saving: ...

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        """Where the recipe differs from the manifest's, its settings stay. The loop then sets the
        position in a new schedule."""
