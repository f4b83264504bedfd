"""torchdata's `StatefulDataLoader`, with its state in a DCP checkpoint of its own."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import PORTABLE, Manifest
from sameloss.common.data import Batch
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.samples import Samples, collate, delivered
from sameloss.torch_cases.backend.training import workarounds

FOLDER = "loader"


class Loader:
    def __init__(self, context: RankContext, recipe: Recipe) -> None:
        self.context, self.data, self.samples = context, recipe.data, Samples(recipe)
        self.key = f"rank-{context.rank}"
        self.sampler = StatefulDistributedSampler(
            self.samples, context.layout.dp, context.dp_rank, shuffle=True, seed=recipe.seed
        )
        self.loader = StatefulDataLoader(
            self.samples,
            recipe.data.batch // context.layout.dp,
            sampler=self.sampler,
            num_workers=recipe.data.workers,
            # Arrays come through a pipe, so a worker that is killed leaves no shared memory.
            collate_fn=collate,
            multiprocessing_context="fork",
            generator=workarounds.generator_for_a_loader(),
        )
        self.batches: Iterator[dict[str, Array]] | None = None

    def next_batch(self) -> Batch:
        if self.batches is None:
            self.batches = iter(self.loader)
        if (columns := next(self.batches, None)) is None:
            self.sampler.set_epoch(self.sampler.epoch + 1)
            self.batches = iter(self.loader)
            columns = next(self.batches)
        return delivered(columns)

    def save(self, folder: Path) -> None:
        # The sampler's state lacks its epoch. DCP would flatten a dictionary, and load only the
        # keys that a fresh loader has, so the state is one object.
        state = pickle.dumps((self.sampler.epoch, self.loader.state_dict()))
        dcp.save({self.key: state}, checkpoint_id=folder / FOLDER)

    def load(self, folder: Path, manifest: Manifest) -> None:
        self.close()
        same_ranks = manifest.layout.sizes == self.context.layout.sizes
        if manifest.kind != PORTABLE and same_ranks and manifest.recipe.data == self.data:
            saved = {self.key: b""}
            dcp.load(saved, checkpoint_id=folder / FOLDER)
            epoch, state = pickle.loads(saved[self.key])
            self.sampler.set_epoch(epoch)
            self.loader.load_state_dict(state)
            return
        epoch, done = self.samples.position(manifest)
        self.sampler.set_epoch(epoch)
        for _ in range(done):
            self.next_batch()

    def close(self) -> None:
        """Drop the iterator, which ends its workers. An empty state makes the loader drop it."""
        self.batches = None
        self.loader.load_state_dict({})


def build(context: RankContext, recipe: Recipe) -> Loader:
    return Loader(context, recipe)
