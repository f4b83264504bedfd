"""The PaddlePaddle trainer that the loop drives: training, with its checkpoints."""

import paddle
from paddle import nn
from paddle.distributed import fleet

from sameloss.common.spec.recipe import Recipe
from sameloss.paddle_cases.backend.training import checkpoint, model, optimizer
from sameloss.paddle_cases.backend.training.auto_parallel.trainer import AutoTrainer
from sameloss.paddle_cases.backend.training.steps import Training
from sameloss.suite.backend.context import RankContext


class Trainer(Training):
    save = checkpoint.save
    load = checkpoint.load


def build(context: RankContext, recipe: Recipe, random_seed: int) -> Trainer | AutoTrainer:
    kind = AutoTrainer if context.layout.auto else Trainer
    return kind(context, recipe, random_seed)


def rehearse() -> None:
    """Run one training step before ranks are forked, with no thread or process group.

    Paddle's layers and kernels are slow on first use. After this, the forked ranks skip that cost.
    """
    recipe, generators = Recipe(), paddle.get_rng_state()
    fleet.DistributedStrategy()
    # Checkpoints hold Paddle's auto-numbered names, which must start where a new process's do.
    with paddle.utils.unique_name.guard():
        embedding = model.Embedding(recipe.model, 1)
        body = (model.Opening(recipe.model), model.Block(recipe, 0, 0, 1), model.Head(embedding))
        network = nn.Sequential(embedding, *body)
        scheduler = optimizer.build_scheduler(recipe.schedule)
        inner = optimizer.build_optimizer(model.canonical_parameters(network), recipe, scheduler)
        tokens = paddle.zeros([1, recipe.model.length], "int64")
        model.cross_entropy(network(tokens), tokens).backward()
        inner.step()
    paddle.set_rng_state(generators)
