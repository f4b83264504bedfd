"""The loss of a micro-batch, weighted so that a step's loss is the mean over all labels."""

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

from sameloss.common.arrays import Array
from sameloss.common.data import IGNORED
from sameloss.common.spec.recipe import Data
from sameloss.paddle_cases.backend.training import model
from sameloss.paddle_cases.backend.training.sequence import Split


class Loss(nn.Layer):
    """Takes the mean where all parts of a batch have as many labels, and fleet averages the parts.

    With uneven labels it takes the sum, and divides that by the labels of an average part.
    """

    def __init__(self, data: Data, split: Split, splits_loss: bool) -> None:
        super().__init__()
        self.sums, self.weight, layout = data.uneven_labels, split.loss_weight, split.layout
        self.parts = data.micro_batches(layout.dp) * layout.dp * layout.cp
        self.label_count = 1  # of the global batch
        self.over_ranks = meta_parallel.ParallelCrossEntropy() if splits_loss else None

    def start_batch(self, labels: Array) -> None:
        if self.sums:
            self.label_count = self.sum_over_ranks(int((labels != IGNORED).sum()))

    def sum_over_ranks(self, own: int) -> int:
        """Add up a count over the ranks that have other tokens: the replicas and the CP ranks.

        Beside experts, the CP ranks are among those that shard.
        """
        hybrid, total = fleet.get_hybrid_communicate_group(), paddle.to_tensor([own])
        for size, group in (
            (hybrid.get_data_parallel_world_size(), hybrid.get_data_parallel_group),
            (hybrid.get_sharding_parallel_world_size(), hybrid.get_sharding_parallel_group),
            (hybrid.get_sep_parallel_world_size(), hybrid.get_sep_parallel_group),
        ):
            if size > 1:
                dist.all_reduce(total, group=group())
        return int(total.item())

    def forward(self, logits: model.Flow, labels: Tensor) -> Tensor:
        if self.over_ranks is None:
            loss = model.cross_entropy(logits, labels, "sum" if self.sums else "mean")
        else:
            wide = model.unpack(logits)[0].astype("float32")
            losses = self.over_ranks(wide.flatten(0, 1), labels.reshape([-1, 1]))
            loss = losses.sum() if self.sums else losses.mean()
        weight = self.weight * self.parts / self.label_count if self.sums else self.weight
        return loss if weight == 1 else loss * weight
