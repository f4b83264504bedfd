"""Laying the model out over the ranks: the mesh, the plan for `parallelize`, and the sharding."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from sameloss.common.arrays import Array
from sameloss.common.models.table import INPUTS
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe
from sameloss.paddle_cases.backend.training import model
from sameloss.paddle_cases.backend.training.auto_parallel import STAGES, workarounds
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Unsupported


def start(context: RankContext) -> None:
    """Join the ranks. Raise Unsupported if this build cannot split a tensor on their device."""
    dist.init_parallel_env()
    ranks = list(range(context.layout.world))
    try:
        dist.shard_tensor(paddle.zeros([len(ranks)]), dist.ProcessMesh(ranks), [dist.Shard(0)])
    except NotImplementedError as error:
        if "in reshard only supported on" not in str(error):
            raise
        kind = context.device.kind
        raise Unsupported(f"Paddle's shard_tensor has no Slice in reshard for {kind}") from None


def build_mesh(layout: Layout) -> dist.ProcessMesh:
    ranks = np.arange(layout.world).reshape(layout.dp, layout.tp)
    return dist.ProcessMesh(ranks, dim_names=["dp", "mp"])  # the plans look for these names


def build_model(recipe: Recipe, mesh: dist.ProcessMesh) -> nn.Layer:
    """Build the model as for one process, and let Paddle distribute it."""
    spec = recipe.model
    embedding = model.Embedding(spec, 1)
    blocks = [model.Block(recipe, number, 0, 1) for number in range(spec.layers)]
    layers = nn.Sequential(
        embedding, model.Opening(spec), *blocks, model.Closing(spec), model.Head(embedding)
    )
    config: dict[str, Any] = {"dp_config": {"sharding_level": 0}}
    if (tp := mesh.get_dim_size("mp")) > 1:
        config["mp_config"] = {"parallelize_plan": _plan(layers, recipe, tp)}
    return dist.parallelize(layers, mesh=mesh, config=config)[0]


def _plan(layers: nn.Layer, recipe: Recipe, tp: int) -> dict[str, Any]:
    """Split each layer as the family's table says. Paddle's rows are a linear layer's inputs."""
    paths = {layer: path for path, layer in layers.named_sublayers()}
    plan = {}
    for prefix, layer in model.canonical_layers(layers):
        row = recipe.parameters[f"{prefix}weight"]
        if row.split_axis is None:
            continue
        if row.is_token_table and workarounds.avoids_splitting(recipe.model.vocabulary, tp):
            plan[paths[layer]] = dist.ColWiseParallel(gather_output=True)
        elif row.is_token_table or row.split_axis == INPUTS:
            plan[paths[layer]] = dist.RowWiseParallel()
        else:
            plan[paths[layer]] = dist.ColWiseParallel()
    return plan


def shard_optimizer(inner: Any, sharding: str | None, mesh: dist.ProcessMesh) -> Any:
    stage = getattr(dist, STAGES[sharding])("dp", mesh) if sharding else None
    return dist.shard_optimizer(inner, stage)


def distribute(share: Array, mesh: dist.ProcessMesh) -> Tensor:
    """Join the replicas' shares of a batch into one tensor, as `shard_dataloader` does."""
    placements = [dist.Shard(0), dist.Replicate()]
    return dist.auto_parallel.api.dtensor_from_local(paddle.to_tensor(share), mesh, placements)
