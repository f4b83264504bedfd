"""The routed experts of a block, and the all-to-all that takes tokens to their ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional

from sameloss.common.models import family_of
from sameloss.common.models.moe import AUXILIARY_WEIGHT, balance_step
from sameloss.common.models.routing import TOP
from sameloss.common.spec.recipe import Model


class Experts(nn.Module):
    """The experts' stacked weights. Under expert parallelism they are DTensors."""

    group: dist.ProcessGroup | None = None

    def __init__(self, model: Model) -> None:
        super().__init__()
        for row in family_of(model).expert_parameters("block"):
            if row.is_expert:
                self.register_parameter(
                    row.name.split(".")[-1], nn.Parameter(torch.zeros(row.shape))
                )

    def split_over(self, mesh: DeviceMesh) -> None:
        self.group = mesh.get_group()
        for name, weight in list(self.named_parameters()):
            split = distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)
            self.register_parameter(name, nn.Parameter(split))

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Run tokens through their experts. They are sorted by expert, `counts` for each."""
        if self.group is None:
            return self._compute(tokens, counts)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        sent, received = (c.view(self.group.size(), -1).sum(1).tolist() for c in (counts, arriving))
        tokens = collectives.all_to_all_single_autograd(tokens, received, sent, self.group)
        outputs = self._compute(tokens, arriving)
        return collectives.all_to_all_single_autograd(outputs, sent, received, self.group)

    def _compute(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """There is a run of tokens for each sender and local expert. An empty one is computed too,
        so that every rank has a gradient and takes part in the backward pass's collectives."""
        weights = (self.gate, self.up, self.down)
        gate, up, down = (w.to_local() if isinstance(w, DTensor) else w for w in weights)
        outputs = []
        for index, run in enumerate(tokens.split(counts.tolist())):
            expert = index % len(up)
            inner = functional.silu(run @ gate[expert].T) * (run @ up[expert].T)
            outputs.append(inner @ down[expert].T)
        return torch.cat(outputs)


class Moe(nn.Module):
    """The router and its experts."""

    sequence_group: dist.ProcessGroup | None = None  # the CP ranks
    loss_scale = 1.0  # what the trainer multiplies a micro-batch's loss by

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.router = nn.Parameter(torch.zeros(model.experts, model.hidden))
        self.register_buffer("balance", torch.zeros(model.experts))
        self.experts = Experts(model)

    def forward(self, x: Tensor) -> Tensor:
        scores = functional.linear(x, self.router).float().softmax(-1)
        routes = self.last_routes = (scores.detach() + self.balance).topk(TOP).indices
        chosen = self._as_mask(routes)
        shares = scores.gather(-1, routes)
        shares = shares / shares.sum(-1, keepdim=True)
        if self.training:
            shares = _WithLoss.apply(shares, self._auxiliary_loss(scores, chosen), self.loss_scale)
        order = routes.flatten().argsort(stable=True)
        outputs = self.experts(x.flatten(0, 1)[order // TOP], chosen.sum((0, 1)))
        outputs = outputs[order.argsort()].unflatten(0, routes.shape)
        return (outputs * shares[..., None].to(outputs)).sum(-2)

    def rebalance(self, routes: Tensor, replicas: DeviceMesh) -> None:
        load = self._as_mask(routes).sum((0, 1))
        for group in replicas.get_all_groups():
            dist.all_reduce(load, group=group)
        step = balance_step(self.model, load.numpy(force=True))
        self.balance += torch.from_numpy(step).to(self.balance)

    def _as_mask(self, routes: Tensor) -> Tensor:
        return functional.one_hot(routes, self.model.experts).sum(-2)

    def _auxiliary_loss(self, scores: Tensor, chosen: Tensor) -> Tensor:
        load = chosen.float().mean(1)
        if self.sequence_group:
            load = collectives.all_reduce(load, "sum", self.sequence_group)
            load = load / self.sequence_group.size()
        return AUXILIARY_WEIGHT * self.model.experts * (load * scores.mean(1)).sum(-1).mean()


class _WithLoss(torch.autograd.Function):
    """Starts a loss's backward pass along with that of `x`, on whichever stage this is."""

    @staticmethod
    def forward(context: Any, x: Tensor, _loss: Tensor, scale: float) -> Tensor:
        context.scale = scale
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.new_full((), context.scale), None
