"""A moving average of the weights. Paddle's own works only in static graphs."""

from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from sameloss.common.arrays import Array
from sameloss.common.recording import state
from sameloss.common.spec.recipe import AVERAGE, Recipe
from sameloss.common.state.regions import Shard
from sameloss.paddle_cases.backend.live.shards import LocalShard, LocalShards


class Average:
    """The weights' moving average. Each rank keeps it for the parts that it has in fp32."""

    def __init__(self, local_shards: LocalShards, inner: Any, recipe: Recipe) -> None:
        self._local_shards, self._inner, self._decay = local_shards, inner, recipe.average or 0.0
        self.held: dict[str, LocalShard] = {}  # by the parameter's name
        for name in local_shards.parameters if recipe.average else ():
            if weight := local_shards.unrounded(inner, name):
                tensor = paddle.zeros(weight.tensor.shape, "float32")
                tensor.name = AVERAGE + name
                self.held[name] = weight._replace(tensor=tensor)

    def move(self) -> None:
        with paddle.no_grad():
            for name, (_, average) in self.held.items():
                if weight := self._local_shards.unrounded(self._inner, name):
                    average.add_((1 - self._decay) * (weight.tensor - average))

    def shards(self) -> Iterator[Shard]:
        for name, each in self.held.items():
            yield Shard(state.parameter_key(AVERAGE + name), each.region, each.read())

    def restore(self, saved: Mapping[str, Array]) -> None:
        keys = set(saved)
        for name, each in self.held.items():
            if (key := state.parameter_key(AVERAGE + name)) in keys:
                each.write(each.region.cut(saved[key]))
