"""The routed experts, and the all-to-all that takes each token to the rank that has its expert."""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.autograd import PyLayer
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp, ScatterOp
from paddle.nn import functional

from sameloss.common.arrays import Array
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Model


class Experts(nn.Layer):
    """This rank's experts, stacked as [expert, outputs, inputs]."""

    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__()
        self.layout, self.total, self.group = layout, model.experts, None
        if layout.ep > 1:
            self.group = fleet.get_hybrid_communicate_group().get_expert_parallel_group()
        self.count = model.experts // (self.group.nranks if self.group else 1)
        hidden, narrow = model.hidden, model.hidden // 2
        self.gate = self.create_parameter([self.count, narrow, hidden])
        self.up = self.create_parameter([self.count, narrow, hidden])
        self.down = self.create_parameter([self.count, hidden, narrow])
        for parameter in self.parameters() if self.group else ():
            copies = fleet.get_hybrid_communicate_group().get_moe_sharding_parallel_group()
            parameter.color = {"color": "moe_expert", "group": copies}  # where V2 reduces it
            parameter.no_sync = parameter.expert = True  # only those ranks start from one value
            parameter.is_distributed = layout.tp > 1  # so that the clip sums over TP ranks too

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        if not self.group:
            return super().sharded_state_dict(structured_name_prefix)
        weights = self.state_dict(structured_name_prefix=structured_name_prefix)
        return {key: dist.shard_weight(key, each, 0, self.group) for key, each in weights.items()}

    def forward(self, rows: Tensor, experts: Array) -> Tensor:
        """Put each row through the expert whose number stands beside it."""
        if not self.group:
            return self._compute(rows, experts)
        if self.layout.tp == 1 or self.layout.sp:
            return self._exchange(rows, experts)
        # TP peers have the same rows, so each sends a part of them.
        tp, count = self.layout.tp, len(experts)
        padded = np.resize(np.arange(count), count + -count % tp)
        own = np.split(experts[padded], tp)[self.group.rank % tp]
        outputs = self._exchange(ScatterOp.apply(take(rows, padded)), own)
        return take(GatherOp.apply(outputs), np.arange(count))

    def _exchange(self, rows: Tensor, experts: Array) -> Tensor:
        # Each expert also gets a spare row, whose output is dropped, so that no tensor is empty.
        count, ranks = len(experts), self.total // self.count
        sources = np.concatenate([np.arange(count), np.zeros(self.total, np.int64)])
        experts = np.concatenate([experts, np.arange(self.total)])
        order, sent = np.argsort(experts, kind="stable"), np.bincount(experts)
        even = [self.count] * ranks
        received = _all_to_all(paddle.to_tensor(sent), even, even, self.group).numpy()
        there, back = (each.reshape(ranks, -1).sum(1).tolist() for each in (sent, received))
        arrived = AllToAll.apply(take(rows, sources[order]), there, back, self.group)
        outputs = self._compute(arrived, np.repeat(np.arange(self.total) % self.count, received))
        return take(AllToAll.apply(outputs, back, there, self.group), np.argsort(order)[:count])

    def _compute(self, rows: Tensor, experts: Array) -> Tensor:
        """Run all experts as one batch. The slots that stay free get no gradient."""
        turn = (experts[:, None] == np.arange(self.count)).cumsum(0)
        slots = turn[np.arange(len(experts)), experts] - 1 + experts * turn.max()
        sources = np.zeros(self.count * turn.max(), np.int64)
        sources[slots] = np.arange(len(experts))
        x = take(rows, sources).reshape([self.count, -1, rows.shape[-1]])
        gate, up, down = map(self._averaged, (self.gate, self.up, self.down))
        inner = functional.silu(paddle.matmul(x, gate, transpose_y=True))
        inner = inner * paddle.matmul(x, up, transpose_y=True)
        return take(paddle.matmul(inner, down, transpose_y=True).flatten(0, 1), slots)

    def _averaged(self, weight: Tensor) -> Tensor:
        """An expert adds up the gradients of several ranks' losses, and their mean is wanted."""
        if not self.group:
            return weight
        return ScaleGradient.apply(weight, 1 / (self.layout.ep * self.layout.cp))


def take(rows: Tensor, numbers: Array) -> Tensor:
    return paddle.gather(rows, paddle.to_tensor(numbers))


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    output = paddle.empty([sum(received), *rows.shape[1:]], rows.dtype)
    dist.alltoall_single(output, rows.contiguous(), sent, received, group)
    return output


class AllToAll(PyLayer):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, sent: list[int], received: list[int], group: Any
    ) -> Tensor:
        context.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _all_to_all(gradient, *context.way_back)


class ScaleGradient(PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * context.factor
