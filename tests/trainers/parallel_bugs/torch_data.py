"""Torch layouts that split the batch, by its samples or along its sequences."""

import torch
import torch.distributed as dist
from recipe import LENGTH, RANKS
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch_collectives import Enter, Gather, summed
from torch_model import Attention, Model, OneProcess, count, summed_loss


class SplitBatch(OneProcess):
    AXIS = 0

    def backward(self, tokens, labels):
        own_tokens, own_labels = (
            whole.chunk(RANKS, self.AXIS)[self.rank] for whole in (tokens, labels)
        )
        # The gradients will be averaged over the ranks, and their sum is what is wanted.
        loss = summed_loss(self.model(own_tokens), own_labels) / count(labels) * RANKS
        loss.backward()
        self.average_gradients()
        return summed(loss).item() / RANKS

    def average_gradients(self):
        """DDP and FSDP have done it during the backward pass."""


class Ddp(SplitBatch):
    BUGS = ("moved-model",)

    def build(self):
        return nn.parallel.DistributedDataParallel(super().build())

    def train(self, tokens, labels):
        loss = super().train(tokens, labels)
        if self.bug == "moved-model":
            # The report moves it to another device. Another type drops the same hooks.
            self.model.double().float()
        return loss


class Fsdp(SplitBatch):
    BUGS = ("untied-head", "bf16-reduction")

    def build(self):
        with torch.device("meta"):
            model = Model(self.options)
        model.to_empty(device="cpu")
        if self.options.model == "tied" and self.bug != "untied-head":
            model.head.weight = model.embed.weight
        self.load(model)
        mesh = dist.init_device_mesh("cpu", (RANKS,))
        reduced_as = torch.bfloat16 if self.bug == "bf16-reduction" else torch.float32
        for module in [*model.blocks.values(), model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduced_as))
        return model


class Zero(SplitBatch):
    """ZeRO-1 by hand: the ranks take turns to own a parameter and its optimizer state."""

    BUGS = ("stale-weights",)

    def owned(self):
        return super().owned()[self.rank :: RANKS]

    def average_gradients(self):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad.div_(RANKS))

    def train(self, tokens, labels):
        loss = super().train(tokens, labels)
        for number, (name, parameter) in enumerate(self.model.named_parameters()):
            layer = self.model.get_submodule(name.rpartition(".")[0])
            if not (self.bug == "stale-weights" and isinstance(layer, nn.Linear)):
                dist.broadcast(parameter.detach(), number % RANKS)
        return loss


class ContextAttention(Attention):
    """Attends from this rank's part of the sequence to the keys and values of all ranks."""

    def attend(self, query, key, value):
        key, value = (Enter.apply(Gather.apply(part, 2)) for part in (key, value))
        causal = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        mask = causal.chunk(RANKS)[dist.get_rank()]
        return functional.scaled_dot_product_attention(query, key, value, mask)


class Context(SplitBatch):
    BUGS = ("local-positions", "context-scale")
    AXIS = 1

    def build(self):
        model = Model(self.options)
        for block in model.blocks.values():
            block.attention = ContextAttention()
            if self.bug != "local-positions":
                block.attention.first_position = self.rank * LENGTH // RANKS
        return self.load(model)

    def average_gradients(self):
        data_ranks = 1
        divisor = data_ranks if self.bug == "context-scale" else data_ranks * RANKS
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad.div_(divisor))
