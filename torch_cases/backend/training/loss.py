"""The loss of a micro-batch, weighted so that a step's loss is the mean over all labels."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from sameloss.common.data import IGNORED
from sameloss.torch_cases.backend.training import model
from sameloss.torch_cases.backend.training.parallel import Parallel


class Loss:
    """Takes the mean where all parts of a batch have as many labels, and Torch averages the parts.

    With uneven labels it takes the sum, and divides that by the labels of the global batch.
    """

    def __init__(self, parallel: Parallel) -> None:
        self.parallel, self.sums = parallel, parallel.recipe.data.uneven_labels
        self.divisor = parallel.micro_batch_divisor * parallel.replica_divisor
        # How large a micro-batch's loss is on average, relative to the step's.
        self.share = self.divisor / (parallel.micro_batches * parallel.meshes.data.size())
        self.label_count = 1  # of the global batch

    def start_batch(self, labels: Tensor) -> None:
        if self.sums:
            self.label_count = self.sum_over_ranks(int((labels != IGNORED).sum()))

    def sum_over_ranks(self, own: int) -> int:
        """Add up a count over the ranks that have other tokens: the replicas and the CP ranks."""
        total = torch.tensor(own, device=self.parallel.device)
        for group in self.parallel.meshes.data.get_all_groups():
            dist.all_reduce(total, group=group)
        return int(total)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = model.cross_entropy(logits, labels, "sum" if self.sums else "mean")
        if isinstance(loss, DTensor):
            self.parallel.facts["loss"], loss = "a vocabulary-parallel one", loss.to_local()
        return loss * (self.divisor / self.label_count) if self.sums else loss
