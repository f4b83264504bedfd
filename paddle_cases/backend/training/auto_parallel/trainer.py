"""The auto-parallel trainer that the loop drives: training, with its flex checkpoints.

Their keys and their files of each rank's state are those of our fleet trainer, so each of the two
loads what the other saved.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from sameloss.common.arrays import Array
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import IGNORED, Batch
from sameloss.common.errors import require
from sameloss.common.recording import state
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.keys import Kind
from sameloss.common.state.regions import Shard
from sameloss.paddle_cases.backend import device
from sameloss.paddle_cases.backend.live.shards import DistributedShards, summed
from sameloss.paddle_cases.backend.training import model, optimizer, rank_state
from sameloss.paddle_cases.backend.training.auto_parallel import LACKS, parallel, workarounds
from sameloss.paddle_cases.backend.training.auto_parallel.splits import Splits
from sameloss.paddle_cases.backend.training.workarounds import joining_flat_shards
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Saving, Stepped, Unsupported


class AutoTrainer:
    """Trains on one rank. `inner` is Paddle's plain optimizer; `optimizer` is its sharded one."""

    def __init__(self, context: RankContext, recipe: Recipe, random_seed: int) -> None:
        self.context, self.recipe = context, recipe
        parallel.start(context)
        workarounds.keep_linear_gradients_partial(context.layout.sharding)
        self.mesh = parallel.build_mesh(context.layout)
        self.model = parallel.build_model(recipe, self.mesh)
        self.local_shards = DistributedShards(model.canonical_layers(self.model), context, recipe)
        self.parameters = self.local_shards.parameters
        self.scheduler = optimizer.build_scheduler(recipe.schedule)
        self.inner = optimizer.build_optimizer(
            self.parameters, recipe, self.scheduler, sharded=True
        )
        self.optimizer = parallel.shard_optimizer(self.inner, context.layout.sharding, self.mesh)
        self.is_fresh = True  # neither a step nor a load has filled the optimizer's state
        self.splits = Splits(self.model, context.layout)
        self.facts = self.splits.facts
        self.facts["sharding"] = type(getattr(self.optimizer, "_shard_fn", None)).__name__
        paddle.seed(random_seed)

    def allocate_state(self) -> None:
        """Create the state, sharded as the first step would, unless it exists."""
        optimizer.allocate_state(self.optimizer, list(self.parameters.values()))

    def train(self, batch: Batch) -> Stepped:
        """Train one step. The loss is that of the whole batch, so every replica has the same."""
        self.model.train()
        count, total = self.recipe.data.micro_batches(self.context.layout.dp), 0.0
        label_count = self._count_labels(batch) if self.recipe.data.uneven_labels else None
        for index in range(count):
            flow, labels = self._inputs(batch.share(index, count))
            if label_count:
                loss = model.cross_entropy(self.model(flow), labels, "sum") * (count / label_count)
            else:
                loss = model.cross_entropy(self.model(flow), labels)
            (loss / count).backward()
            total += summed(loss.detach())._local_value().item()
        pairs = [(parameter, parameter.grad) for parameter in self.parameters.values()]
        gradients, rate = list(self.local_shards.gradients(pairs)), self.inner.get_lr()
        self.splits.observe_gradients()
        self.optimizer.step()
        self.optimizer.clear_grad()
        self.scheduler.step()
        self.splits.observe_weights()
        self.splits.observe_moments(self.inner)
        self.is_fresh = False
        return Stepped(total / count, rate, gradients)

    def _count_labels(self, batch: Batch) -> int:
        """Count the labels of the global batch that are not ignored."""
        labels = parallel.distribute(batch.labels, self.mesh).numpy()  # which gathers them
        return int((labels != IGNORED).sum())

    def _inputs(self, batch: Batch) -> tuple[model.Flow, paddle.Tensor]:
        flow = parallel.distribute(batch.tokens, self.mesh)
        if batch.positions is not None and batch.mask is not None:
            extras = (
                parallel.distribute(each, self.mesh) for each in (batch.positions, batch.mask)
            )
            flow = (flow, *extras)
        return flow, parallel.distribute(batch.labels, self.mesh)

    def evaluate(self, batch: Batch) -> Array:
        self.model.eval()
        with paddle.no_grad():
            logits = self.model(self._inputs(batch)[0]).numpy()  # which gathers them
        shares = np.split(logits, self.context.layout.dp)
        return shares[self.context.dp_rank]

    def generate(self, prompt: list[int], end: int | None) -> list[int]:
        raise Unsupported(f"{LACKS} generation")

    def routes(self) -> dict[str, Array]:
        return {}

    def tensors(self) -> list[Shard]:
        self.allocate_state()
        return list(self.local_shards.shards(self.inner))

    def scalars(self) -> dict[str, float]:
        return {state.SCHEDULER_STEP: self.scheduler.last_epoch}

    def random_state(self) -> bytes:
        return device.random_state(self.context)

    def restore(self, saved: Mapping[str, Array]) -> None:
        if any(state.kind_of(key) is Kind.OPTIMIZER for key in saved):
            self.allocate_state()
            self.is_fresh = False
        self.local_shards.restore(self.inner, saved)
        if state.SCHEDULER_STEP in saved:
            optimizer.seek(self.scheduler, self.recipe.schedule, int(saved[state.SCHEDULER_STEP]))

    def save(self, folder: Path, request: Save) -> Saving:
        if self.is_fresh and self.recipe.has_optimizer_state:
            workarounds.make_state_before_it_is_read(self.allocate_state)
        dist.save_state_dict(self.parameters | self._optimizer_state(), str(folder))
        rank_state.save(folder, self.context, scheduler=self.scheduler.state_dict())
        return Saving("flex")

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        require(
            manifest.kind == "flex", f"only {manifest.layout} can load this: save it as reshardable"
        )
        wanted = self.parameters | ({} if weights_only else self._optimizer_state())
        with joining_flat_shards(folder):
            dist.load_state_dict(
                workarounds.loadable(wanted, self.context.layout.world), str(folder)
            )
        if weights_only:
            return
        self.is_fresh, saved = False, manifest.recipe
        if saved.optimizer.betas != self.recipe.optimizer.betas:
            self.local_shards.change_betas(self.inner, saved.optimizer.betas)
        own = rank_state.load(folder, self.context, manifest)
        if saved.schedule == self.recipe.schedule:
            self.scheduler.set_state_dict(own["scheduler"])
        if "rng" in own:
            device.set_generator_state(self.context, own["rng"][0])

    def _optimizer_state(self) -> dict[str, Tensor]:
        """The optimizer's distributed tensors, under names that no layout changes.

        A key such as `linear_0.w_0_moment1_0` becomes `blocks.0.qkv.weight.moment1_0`.
        """
        if not self.recipe.has_optimizer_state:
            return {}
        tensors = self.optimizer.state_dict()
        return {
            f"{name}.{key.removeprefix(f'{parameter.name}_')}": tensor
            for name, parameter in self.parameters.items()
            for key, tensor in tensors.items()
            if key.startswith(f"{parameter.name}_")
        }
