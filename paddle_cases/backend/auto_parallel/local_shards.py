"""Which part of each canonical tensor this rank holds, by each distributed tensor's placements.

This is read from the live objects, independently of the checkpoint code that it helps to judge.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from sameloss.common.checkpoint.formats import paddle_state
from sameloss.common.recording import state
from sameloss.common.state.regions import Region, Shard
from sameloss.paddle_cases.backend import optimizer_state
from sameloss.paddle_cases.backend.local_shards import LocalShard, LocalShards


class DistributedShards(LocalShards):
    def weight(self, name: str) -> LocalShard:
        return self._local(name, self.parameters[name])

    def accumulators(self, inner: Any, name: str) -> dict[str, LocalShard]:
        """Each has placements of its own, which under sharding are not its parameter's."""
        found = optimizer_state.slots(inner, self.parameters[name]).accumulators
        return {key: self._local(name, tensor) for key, tensor in found.items()}

    def gradients(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Shard]:
        for parameter, gradient in pairs:
            name = self._names[parameter.name]
            local = self._local(name, summed(gradient))
            yield Shard(state.gradient_key(name), local.region, local.read())

    def _local(self, name: str, tensor: Tensor) -> LocalShard:
        is_matrix = tensor.ndim == 2  # and not a power of beta
        transposed = is_matrix and paddle_state.is_transposed(self._table[name])
        region = Region.all_of(tensor.shape, transposed)
        if not tensor.is_dist():
            return LocalShard(region, tensor)
        indices = (self.context.dp_rank, self.context.tp_rank)
        axes = zip(tensor.placements, indices, tensor.process_mesh.shape, strict=True)
        for placement, index, size in axes:
            if placement.is_shard():
                region = region.chunk(placement.get_dim(), index, size)
        local = tensor._local_value()
        if tuple(local.shape) != region.box:
            raise ValueError(f"a shard of {name} has shape {local.shape}, not {list(region.box)}")
        return LocalShard(region, local)


def summed(tensor: Tensor) -> Tensor:
    """Paddle puts off a sum over ranks until it is needed. This does it, in a copy."""
    placements = [dist.Replicate() if each.is_partial() else each for each in tensor.placements]
    return dist.reshard(tensor, tensor.process_mesh, placements)
