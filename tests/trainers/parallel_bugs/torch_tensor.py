"""Tensor parallelism in Torch: by DTensor, and by hand as Megatron does it."""

import torch.distributed as dist
from recipe import INNER, RANKS, VOCABULARY, WIDTH
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch_collectives import Enter, Gather, Sum, clip_by_global_norm
from torch_model import Model, OneProcess


class DTensors(OneProcess):
    """It needs the fused model."""

    BUGS = ("fused-halves",)

    def build(self):
        model, mesh = super().build(), dist.init_device_mesh("cpu", (RANKS,))
        # Rank 0 computes the gate and rank 1 the rest, so each needs the other's part.
        between = None if self.bug == "fused-halves" else Replicate()
        for block in model.blocks.values():
            plan = {f"attention.{name}": ColwiseParallel() for name in ("query", "key", "value")}
            plan["attention.out"] = RowwiseParallel()
            plan["mlp.gate_up"] = ColwiseParallel(output_layouts=between)
            plan["mlp.down"] = RowwiseParallel(input_layouts=between)
            parallelize_module(block, mesh, plan)
        return model

    def clip(self):
        split, replicated = [], []
        for gradient in (parameter.grad for parameter in self.model.parameters()):
            if not isinstance(gradient, DTensor):
                replicated.append(gradient)
            else:
                (placement,) = gradient.placements
                (split if placement.is_shard() else replicated).append(gradient.to_local())
        clip_by_global_norm(split, replicated)


class EnterInPlace(Enter):
    """Right only for a contiguous gradient: of any other, `contiguous` makes a copy."""

    @staticmethod
    def backward(_, gradient):
        dist.all_reduce(gradient.contiguous())
        return gradient


class Column(nn.Linear):
    def __init__(self, outputs, enter):
        super().__init__(WIDTH, outputs // RANKS, bias=False)
        self.enter = enter

    def forward(self, x):
        return super().forward(self.enter(x))


class Row(nn.Linear):
    def __init__(self, inputs, bias):
        super().__init__(inputs // RANKS, WIDTH, bias)

    def forward(self, x):
        total = Sum.apply(functional.linear(x, self.weight))
        return total if self.bias is None else total + self.bias.to(total.dtype)


class Head(Column):
    """Splits the vocabulary, and multiplies with the sequence as the first axis."""

    def forward(self, x):
        part = functional.linear(self.enter(x).transpose(0, 1).contiguous(), self.weight)
        return Gather.apply(part, -1).transpose(0, 1)


class ByHand(OneProcess):
    BUGS = ("reduced-copy",)

    def build(self):
        model = Model(self.options)
        enter = EnterInPlace.apply if self.bug == "reduced-copy" else Enter.apply
        for block in model.blocks.values():
            attention, mlp = block.attention, block.mlp
            attention.query, attention.key, attention.value = (
                Column(WIDTH, enter) for _ in range(3)
            )
            attention.out = Row(WIDTH, bias=False)
            mlp.gate, mlp.up = (Column(INNER, enter) for _ in range(2))
            mlp.down = Row(INNER, bias=True)
        model.head = Head(VOCABULARY, enter)
        return self.load(model)

    def clip(self):
        split = [layer.weight for layer in self.model.modules() if isinstance(layer, nn.Linear)]
        replicated = [p for p in self.model.parameters() if not any(p is each for each in split)]
        clip_by_global_norm([p.grad for p in split], [p.grad for p in replicated])
