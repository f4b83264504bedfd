"""Reproductions in the auto-parallel API. A control comes first if it shows the cause."""

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn, optimizer

from sameloss.paddle_cases.backend.auto_parallel.parallel import start
from sameloss.suite.backend.context import RankContext
from sameloss.suite.scenarios.known import expect


def two_ranks(context: RankContext) -> dist.ProcessMesh:
    start(context)
    return dist.ProcessMesh([0, 1], dim_names=["x"])


def column(values: list[float], mesh: dist.ProcessMesh, placement: dist.Placement) -> nn.Layer:
    """A layer whose weight is a distributed tensor, with one value in each row."""
    layer = nn.Linear(len(values), 1, bias_attr=False)
    layer.weight.set_value(paddle.to_tensor(values).unsqueeze(1))
    layer.weight = dist.shard_tensor(layer.weight, mesh, [placement])
    return layer


def rounded(tensor: Tensor) -> list[float]:
    return [round(value, 4) for value in tensor.numpy().flatten().tolist()]


def auto_parallel_takes_an_uneven_split(context: RankContext) -> None:
    """This is an output layer that is tied to a token table of 4, and then of 5 tokens."""
    mesh = two_ranks(context)
    for tokens in (4, 5):
        table = column([1.0] * tokens, mesh, dist.Shard(0)).weight
        x = dist.shard_tensor(paddle.ones([1, 1]), mesh, [dist.Replicate()], stop_gradient=False)
        paddle.matmul(x, table, transpose_y=True).sum().backward()
        expect(f"Gradient of a table of {tokens} rows", rounded(table.grad), [1] * tokens)


def reading_sharded_state_takes_no_step(context: RankContext) -> None:
    layer = column([1.0, 1.0], two_ranks(context), dist.Replicate())
    adamw = optimizer.AdamW(0.5, parameters=layer.parameters(), weight_decay=0.1)
    for what, each in (("AdamW", adamw), ("shard_optimizer", dist.shard_optimizer(adamw))):
        each.state_dict()
        expect(f"Weights after the state_dict of {what}", rounded(layer.weight), [1, 1])


def distributed_tensor_describes_its_shard(context: RankContext) -> None:
    mesh = two_ranks(context)
    for method in ("state_dict", "sharded_state_dict"):
        saved, loaded = (column(v, mesh, dist.Shard(0)) for v in ([1.0, 2.0], [0.0, 0.0]))
        folder = str(context.folder / "checkpoints" / method)
        dist.save_state_dict(getattr(saved, method)(), folder)
        dist.load_state_dict(getattr(loaded, method)(), folder)
        expect(f"Weights that went through {method}, with no error", rounded(loaded.weight), [1, 2])


def stage2_shards_a_tied_gradient(context: RankContext) -> None:
    """The numbers are right, but every rank keeps the whole gradient of a large weight."""
    mesh = two_ranks(context)
    for what in ("an untied", "a tied"):
        table = column([1.0] * 4, mesh, dist.Replicate()).weight
        dist.shard_optimizer(optimizer.AdamW(parameters=[table]), dist.ShardingStage2("x", mesh))
        tokens = dist.shard_tensor(paddle.zeros([2, 1], "int64"), mesh, [dist.Shard(0)])
        output = nn.functional.embedding(tokens, table)
        if what == "a tied":
            output = paddle.matmul(output, table, transpose_y=True)
        output.sum().backward()
        expect(f"Rows on each rank of {what} table's gradient", table.grad._local_shape[0], 2)
