"""A small model whose sizes few numbers of ranks divide, with its data and its loop."""

from collections import OrderedDict

import torch
from torch import nn
from trainers.holding.watching import STEPS


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(5, 12, bias=False), nn.Linear(6, 5)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(gate.sigmoid() * up)


def build():
    """The last layer has one row, so some ranks hold none of it. Two layers have one shape."""
    torch.manual_seed(0)
    sizes = {"up": (5, 7), "down": (7, 5), "again": (5, 7), "back": (7, 5)}
    layers = OrderedDict((name, nn.Linear(*each)) for name, each in sizes.items())
    return nn.Sequential(layers | {"gated": Gated(), "head": nn.Linear(5, 1)})


def batch(step, rank=0, ranks=1):
    rows = torch.randn(12, 5, generator=torch.Generator().manual_seed(step))
    return rows.chunk(ranks)[rank]


def loss_of(output, _=None):
    return (output.float() - 2).square().mean()


def adam(parameters):
    return torch.optim.Adam(parameters, 1e-3, foreach=False)


def loop(model, optimizer, rank=0, ranks=1):
    for step in STEPS:
        loss_of(model(batch(step, rank, ranks))).backward()
        optimizer.step()
        optimizer.zero_grad()


def alone():
    model = build()
    loop(model, adam(model.parameters()))
