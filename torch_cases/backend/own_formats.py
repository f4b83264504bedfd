"""A minimal DCP save and load, for `suite/scenarios/loaders.py`."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from sameloss.common.arrays import Array
from sameloss.suite.backend.context import RankContext
from sameloss.torch_cases.backend.device import device_of


class Dcp:
    shards = "*.distcp"

    def save(self, context: RankContext, folder: Path, row: Array) -> None:
        own = torch.tensor(row[None], device=device_of(context))
        weight = DTensor.from_local(own, init_device_mesh(own.device.type, (2,)), [Shard(0)])
        dcp.save({"weight": weight}, checkpoint_id=folder)

    def load(self, context: RankContext, folder: Path) -> Array:
        state = {"weight": torch.zeros(2, 64, device=device_of(context))}
        dcp.load(state, checkpoint_id=folder)
        loaded: Array = state["weight"].numpy(force=True)
        return loaded
