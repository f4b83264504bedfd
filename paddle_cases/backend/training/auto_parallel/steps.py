"""Training and evaluation with Paddle's auto-parallel API."""

from collections.abc import Mapping

import numpy as np
import paddle

from sameloss.common.arrays import Array
from sameloss.common.data import Batch
from sameloss.common.recording import state
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.keys import Kind
from sameloss.common.state.regions import Shard
from sameloss.paddle_cases.backend import device
from sameloss.paddle_cases.backend.live.shards import DistributedShards, summed
from sameloss.paddle_cases.backend.training import model, optimizer
from sameloss.paddle_cases.backend.training.auto_parallel import LACKS, parallel, workarounds
from sameloss.paddle_cases.backend.training.auto_parallel.splits import Splits
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Stepped, Unsupported


class AutoTraining:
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
        """The loss is that of the whole batch, and so the same on every replica."""
        self.model.train()
        count, total = self.recipe.data.micro_batches(self.context.layout.dp), 0.0
        for index in range(count):
            flow, labels = self._inputs(batch.share(index, count))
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
            done = int(saved[state.SCHEDULER_STEP])
            rebuilt = optimizer.build_scheduler(self.recipe.schedule, done)
            self.scheduler.set_state_dict(rebuilt.state_dict())
