"""The recipe's samples as a data set, for each framework's own loader."""

import os
from collections.abc import Sequence

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch, Sampler
from sameloss.common.errors import require
from sameloss.common.spec.recipe import Recipe


class Samples:
    """The recipe's training samples, as a data set. Each one tells which process fetched it."""

    def __init__(self, recipe: Recipe) -> None:
        self._data, self._training = recipe.data, Sampler(recipe).training
        require(
            self._data.samples % self._data.batch == 0,
            "with Data.workers, the batch must divide the samples: no batch spans two epochs",
        )

    def __len__(self) -> int:
        return self._data.samples

    def __getitem__(self, index: int) -> dict[str, Array]:
        columns = vars(self._training).items()
        sample = {name: values[index] for name, values in columns if values is not None}
        return sample | {"process": np.array(os.getpid())}

    def position(self, manifest: Manifest) -> tuple[int, int]:
        """The epoch in which a checkpoint was saved, and how many of its batches were done."""
        epoch, done = divmod(manifest.consumed_samples, self._data.samples)
        require(
            done % self._data.batch == 0,
            f"a loader skips whole batches, and {self._data.batch} does not divide {done} samples",
        )
        return epoch, done // self._data.batch


def collate(samples: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def delivered(columns: dict[str, Array]) -> Batch:
    """Make a batch of what a loader delivered, which must have come from a worker process."""
    if os.getpid() in columns.pop("process"):
        raise RuntimeError("the rank fetched its batch itself, and no worker of the loader did")
    return Batch(**columns)
