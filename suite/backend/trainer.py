"""The interface that the training loop needs from each framework's trainer."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch
from sameloss.common.spec.phase import Save
from sameloss.common.state.regions import Shard


class Unsupported(Exception):
    """The device lacks what the phase needs, so its case skips."""


class Stepped(NamedTuple):
    """What one training step produced on this rank."""

    # None except on the last pipeline stage. The mean over the replicas is the batch's loss.
    loss: float | None
    rate: float  # the learning rate
    gradients: list[Shard]  # this rank's, from before clipping
    # The optimizer's hyperparameters that a load can overwrite, by canonical key.
    settings: Mapping[str, object] = {}


class Saving(NamedTuple):
    """A save that has started, and may still be writing in the background."""

    kind: str  # the native format in use
    wait: Callable[[], object] = lambda: None  # returns once this rank's files are written


class Learner(Protocol):
    """One rank's model and optimizer. Every rank makes the same calls in the same order.

    A batch holds only the samples of this rank's data-parallel replica.
    """

    facts: dict[str, str]  # what really ran, such as the schedule and the precision

    def train(self, batch: Batch) -> Stepped: ...

    def tensors(self) -> Iterable[Shard]:
        """This rank's weights, buffers, averages and optimizer state, from the live objects."""

    def scalars(self) -> dict[str, float]:
        """The scheduler's and the loss scaler's state, under canonical keys."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Set this rank's part from unsharded canonical state. Other state stays as it is."""

    def save(self, folder: Path, request: Save) -> Saving: ...

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        """Load a native checkpoint. Where this trainer's recipe differs from the saved one, keep
        this trainer's settings. If the schedule is new, the loop then sets its position."""


class Trainer(Learner, Protocol):
    """The trainer of our own models, which also evaluate, route, generate and drop out."""

    def evaluate(self, batch: Batch) -> Array | None:
        """Return the logits on the last pipeline stage, and None on the others."""

    def routes(self) -> Mapping[str, Array]:
        """The experts of each token in the last `train` or `evaluate`, for this rank's blocks.

        Each is [sample, position, 2], with -1 at the positions that another rank routed.
        """

    def generate(self, prompt: list[int], end: int | None) -> list[int]: ...

    def random_state(self) -> bytes: ...


class LibraryTrainer(Learner, Protocol):
    """The trainer of a library's model. Its state has the names that the library's files have."""

    @property
    def strays(self) -> set[str]:
        """The parameters that the library did not load from the first checkpoint."""

    def export(self, folder: Path) -> None: ...

    def open(self, folder: Path) -> None:
        """Replace the model with the one that `from_pretrained` makes of this folder."""
