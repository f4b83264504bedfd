"""Expert parallelism by hand in Torch. Both layouts need the model with experts."""

import torch
import torch.distributed as dist
from recipe import CHOSEN, EXPERTS, RANKS
from torch_collectives import Enter, Exchange, Sum, clip_by_global_norm
from torch_data import SplitBatch
from torch_model import Mixture, Model, OneProcess

HELD = EXPERTS // RANKS


class SplitExperts(OneProcess):
    def build(self):
        model = Model(self.options)
        for block in model.blocks.values():
            block.mlp = self.mixture(range(self.rank * HELD, (self.rank + 1) * HELD))
        return self.load(model)

    def gradients(self):
        """Return those of this rank's experts, and the others."""
        named = dict(self.model.named_parameters())
        experts = [named.pop(name).grad for name in list(named) if ".experts." in name]
        return experts, [parameter.grad for parameter in named.values()]

    def clip(self):
        clip_by_global_norm(*self.gradients())


class SendingMixture(Mixture):
    """Sends each token to the ranks that hold its experts, and gets the results back."""

    def mix(self, x, scores, chosen):
        wanted, order = chosen.flatten().sort(stable=True)
        sent, ones = (wanted // HELD).bincount(minlength=RANKS), [1] * RANKS
        sent, received = sent.tolist(), Exchange.apply(sent, ones, ones).tolist()
        rows, wanted = (Exchange.apply(t, sent, received) for t in (x[order // CHOSEN], wanted))
        results = super().mix(rows, torch.ones(len(rows), 1), wanted[:, None])
        weighted = Exchange.apply(results, received, sent) * scores.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // CHOSEN, weighted)


class AllToAll(SplitExperts, SplitBatch):
    """Each rank has a share of the batch."""

    BUGS = ("expert-scale",)

    def mixture(self, held):
        return SendingMixture(held)

    def average_gradients(self):
        experts, others = self.gradients()
        for gradient in others:
            dist.all_reduce(gradient.div_(RANKS))
        if self.bug != "expert-scale":
            for gradient in experts:
                gradient.div_(RANKS)


class SummingMixture(Mixture):
    """Runs this rank's experts on the tokens that chose them, and sums over the ranks."""

    def __init__(self, held, sums_score_gradients):
        super().__init__(held)
        self.sums_score_gradients = sums_score_gradients

    def mix(self, x, scores, chosen):
        if self.sums_score_gradients:
            scores = Enter.apply(scores)
        return Sum.apply(super().mix(Enter.apply(x), scores, chosen))


class AllReduce(SplitExperts):
    """Each rank has the whole batch."""

    BUGS = ("partial-router",)

    def mixture(self, held):
        return SummingMixture(held, sums_score_gradients=self.bug != "partial-router")
