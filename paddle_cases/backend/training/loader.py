"""`paddle.io.DataLoader`. It has no state, so a resume sets the epoch and skips what was done."""

from collections.abc import Iterator
from pathlib import Path

from paddle import Tensor, io

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.worker.samples import Samples, collate, delivered


class Loader:
    def __init__(self, context: RankContext, recipe: Recipe) -> None:
        self.samples, replicas = Samples(recipe), context.layout.dp
        self.sampler = io.DistributedBatchSampler(
            self.samples, recipe.data.batch // replicas, replicas, context.dp_rank, shuffle=True
        )
        self.loader = io.DataLoader(
            self.samples,
            batch_sampler=self.sampler,
            collate_fn=collate,
            num_workers=recipe.data.workers,
            use_shared_memory=False,  # a worker that is killed would leave its files in /dev/shm
        )
        self.batches: Iterator[dict[str, Tensor]] = iter(())

    def next_batch(self) -> Batch:
        if (columns := next(self.batches, None)) is None:
            self.batches = iter(self.loader)  # the sampler moves on to its next epoch by itself
            columns = next(self.batches)
        return delivered({name: tensor.numpy() for name, tensor in columns.items()})

    def save(self, folder: Path) -> None:
        """Add nothing: the manifest has the count of samples."""

    def load(self, folder: Path, manifest: Manifest) -> None:
        self.close()
        epoch, done = self.samples.position(manifest)
        self.sampler.set_epoch(epoch)
        for _ in range(done):
            self.next_batch()

    def close(self) -> None:
        """Finish the epoch, which is Paddle's only public way to end the workers."""
        for _ in self.batches:
            pass
        self.batches = iter(())


def build(context: RankContext, recipe: Recipe) -> Loader:
    return Loader(context, recipe)
