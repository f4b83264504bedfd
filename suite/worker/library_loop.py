"""The steps of the loop that differ for a library's own model."""

from pathlib import Path
from typing import cast

import numpy as np

from sameloss.common.checkpoint import huggingface
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import require
from sameloss.common.recording import state
from sameloss.common.spec.phase import Load
from sameloss.suite.backend.trainer import Trainer
from sameloss.suite.worker.loop import Loop


class LibraryLoop(Loop):
    """Starts from the tiny model that was published, and exports through the library."""

    def start(self, random_seed: int, seed_offset: int) -> Trainer:
        folder = self.store.root / huggingface.PUBLISHED
        self.library = self.backend.library_module().build(self.context, self.recipe, folder)
        for name in self.library.strays:
            self.journal.declare("strays", name)
        if seed_offset:
            weights = huggingface.weights(folder)
            self.library.restore({state.parameter_key(n): weights[n] / 2 for n in weights})
        return cast(Trainer, self.library)  # `obstacle` refuses the actions that would need more

    def export(self, folder: Path) -> None:
        self.library.export(folder)

    def require_same_model(self, folder: Path, manifest: Manifest) -> None:
        require(manifest.recipe.model == self.recipe.model, f"{folder} holds another model")

    def load_export(self, folder: Path, manifest: Manifest, request: Load) -> None:
        """Go on from the weights. Under plain SGD, they are all of the tensors that a run has."""
        require(self.recipe.optimizer.kind == "sgd", "an export has no moments: train it by SGD")
        self.library.open(folder)
        self.library.restore({state.SCHEDULER_STEP: np.array(manifest.schedule["step"])})
