"""Splitting each sequence: over the TP ranks between layers (SP), and over the CP ranks throughout.

Under SP the hidden states are [position, sample, hidden], since fleet splits the first axis.
"""

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.autograd import PyLayer
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils

from sameloss.common.arrays import Array
from sameloss.common.spec.layout import Layout


class Split:
    """The positions that one rank has, and the operations that join them with its peers'."""

    def __init__(self, length: int, layout: Layout | None = None, rank: int = 0) -> None:
        self.length, self.layout = length, layout or Layout()
        self.sp, self.cp = self.layout.sp, self.layout.cp
        place = self.layout.coordinates(rank)
        by_cp_rank = np.array(self.layout.positions_by_cp_rank(length))
        self.queries = by_cp_rank[place["cp"]]
        self.keys = np.concatenate(by_cp_rank)  # in the order in which they are gathered
        self.held = np.split(self.queries, self.layout.tp)[place["tp"]] if self.sp else self.queries

    @property
    def is_whole(self) -> bool:
        return self.layout.sequence_parts == 1

    @property
    def loss_weight(self) -> float:
        """The weight of this rank's loss: fleet sums gradients over `sep`, averages over `cp`."""
        return 1.0 if self.layout.ep > 1 else 1 / self.cp

    def cp_group(self) -> Any:
        """The CP ranks' group. fleet allows `cp_degree` only with experts, and `sep` without."""
        hybrid = fleet.get_hybrid_communicate_group()
        if self.layout.ep > 1:
            return hybrid.get_context_parallel_group()
        return hybrid.get_sep_parallel_group()

    def cut(self, values: Array) -> Array:
        """This CP rank's part of [sample, position]."""
        return values[:, self.queries] if self.cp > 1 else values

    def cut_mask(self, mask: Array) -> Array:
        """The mask of this CP rank's queries, with the keys as they are gathered."""
        own = self.cut(mask) if mask.ndim == 3 else mask
        return own[..., self.keys]

    def swapped(self, x: Tensor) -> Tensor:
        """Under SP, go between [sample, position, …] and [position, sample, …]."""
        return x.transpose([1, 0, 2]) if self.sp else x

    def scatter(self, x: Tensor) -> Tensor:
        if not self.sp:
            return x
        return sequence_parallel_utils.ScatterOp.apply(self.swapped(x).contiguous())

    def gather(self, x: Tensor) -> Tensor:
        return self.swapped(sequence_parallel_utils.GatherOp.apply(x)) if self.sp else x

    def all_keys(self, x: Tensor) -> Tensor:
        """Gather keys or values of five axes over the CP ranks, along the fourth."""
        if self.cp == 1:
            return x
        gathered = AllGather.apply(x.transpose([3, 1, 2, 0, 4]), self.cp_group())
        return gathered.transpose([3, 1, 2, 0, 4])

    def whole_logits(self, logits: Tensor) -> Array:
        if self.cp == 1:
            return np.asarray(logits.numpy())
        gathered = AllGather.apply(logits.transpose([1, 0, 2]), self.cp_group()).numpy()
        return np.ascontiguousarray(gathered[np.argsort(self.keys)].swapaxes(0, 1))

    def whole_loss(self, loss: float) -> float:
        if self.cp == 1:
            return loss
        losses = AllGather.apply(paddle.to_tensor([loss]), self.cp_group())
        return float(sum(losses.tolist())) / (self.cp * self.loss_weight)

    def sum_over_parts(self, counts: Tensor) -> None:
        if self.sp:
            hybrid = fleet.get_hybrid_communicate_group()
            dist.all_reduce(counts, group=hybrid.get_model_parallel_group())
        if self.cp > 1:
            dist.all_reduce(counts, group=self.cp_group())

    def mark(self, layer: nn.Layer) -> None:
        """Have whole weights' gradients summed under SP, where each sees only some positions."""
        for parameter in layer.parameters() if self.sp else ():
            if not parameter.is_distributed:
                sequence_parallel_utils.mark_as_sequence_parallel_parameter(parameter)


class AllGather(PyLayer):
    """Joins the ranks' tensors along the first axis. Each rank uses all, so gradients add up."""

    @staticmethod
    def forward(context: Any, own: Tensor, group: Any) -> Tensor:
        context.group, context.shape = group, own.shape
        whole = paddle.empty([own.shape[0] * group.nranks, *own.shape[1:]], own.dtype)
        dist.stream.all_gather(whole, own.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        own = paddle.empty(context.shape, gradient.dtype)
        dist.stream.reduce_scatter(own, gradient.contiguous(), group=context.group)
        return own
