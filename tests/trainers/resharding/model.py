"""A tiny language model. Its last norm is the tensor whose moments a mistake loses."""

from collections import OrderedDict

import torch
from torch import nn
from trainers.resharding.job import VOCABULARY


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(10)
        self.up, self.down = nn.Linear(10, 14, bias=False), nn.Linear(14, 10, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def build():
    layers = OrderedDict(embed=nn.Embedding(VOCABULARY, 10), first=Block(), second=Block())
    return nn.Sequential(layers | {"norm": nn.RMSNorm(10), "head": nn.Linear(10, VOCABULARY)})


def adam(parameters):
    return torch.optim.AdamW(parameters, 3e-3, weight_decay=0.1, foreach=False)


def cross_entropy(logits, labels, reduction="mean"):
    flat = logits.float().flatten(0, 1)
    return nn.functional.cross_entropy(flat, labels.flatten(), reduction=reduction)


def loss_of(model, texts, reduction="mean"):
    return cross_entropy(model(texts[:, :-1]), texts[:, 1:], reduction)
