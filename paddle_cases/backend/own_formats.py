"""Minimal flex and layer-file saves and loads, for `suite/scenarios/loaders.py`."""

from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

from sameloss.common.arrays import Array
from sameloss.paddle_cases.backend.training.parallel import degrees
from sameloss.suite.backend.context import RankContext


def start_fleet(context: RankContext) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = degrees(context.layout)
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


class Flex:
    shards = "*.distcp"

    def save(self, context: RankContext, folder: Path, row: Array) -> None:
        start_fleet(context)
        own = paddle.to_tensor(row[None])
        weight = dist.ShardedWeight("weight", own, (1, 64), (2, 64), (context.rank, 0))
        dist.save_state_dict({"weight": weight}, str(folder))

    def load(self, context: RankContext, folder: Path) -> Array:
        weight = dist.ShardedWeight("weight", paddle.zeros([2, 64]), (2, 64), (2, 64), (0, 0))
        dist.load_state_dict({"weight": weight}, str(folder))
        return np.asarray(weight.local_tensor.numpy())


class LayerFiles:
    shards = "*.pdparams"

    def save(self, context: RankContext, folder: Path, row: Array) -> None:
        layers = self._two_layers(context)
        layers.parameters()[0].set_value(row[None])
        layers.save_state_dict(str(folder))

    def load(self, context: RankContext, folder: Path) -> Array:
        layers = self._two_layers(context)
        layers.set_state_dir(str(folder))
        return np.concatenate([weight.numpy() for weight in layers.parameters()])

    @staticmethod
    def _two_layers(context: RankContext) -> nn.Layer:
        start_fleet(context)
        zeros = nn.initializer.Constant(0.0)
        layers = [LayerDesc(nn.Linear, 1, 64, zeros, bias_attr=False)] * 2
        return PipelineLayer(layers, topology=fleet.get_hybrid_communicate_group().topology())
