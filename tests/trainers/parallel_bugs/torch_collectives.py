"""Collectives for the layouts that are split by hand, with their gradients."""

import torch
import torch.distributed as dist
from recipe import CLIP, RANKS
from torch.autograd import Function


def summed(tensor):
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def clip_by_global_norm(split, replicated):
    """Both arguments are lists of this rank's gradients."""

    def squares(gradients):
        return sum((gradient.square().sum() for gradient in gradients), torch.zeros(()))

    norm = (summed(squares(split)) + squares(replicated)).sqrt()
    factor = (CLIP / (norm + 1e-6)).clamp(max=1)
    for gradient in [*split, *replicated]:
        gradient.mul_(factor)


class Enter(Function):
    """Hands a replicated tensor to work that is split, and sums the parts of its gradient."""

    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, gradient):
        return summed(gradient)


class Sum(Function):
    """Sums the ranks' parts, for work that is replicated."""

    @staticmethod
    def forward(_, part):
        return summed(part)

    @staticmethod
    def backward(_, gradient):
        return gradient


class Gather(Function):
    """Joins the ranks' parts along an axis, for work that is replicated."""

    @staticmethod
    def forward(saved, part, axis):
        saved.axis, part = axis, part.contiguous()
        parts = [torch.empty_like(part) for _ in range(RANKS)]
        dist.all_gather(parts, part)
        return torch.cat(parts, axis)

    @staticmethod
    def backward(saved, gradient):
        return gradient.chunk(RANKS, saved.axis)[dist.get_rank()], None


class Exchange(Function):
    """An all-to-all of rows. `sent` and `received` have their numbers for each rank."""

    @staticmethod
    def forward(saved, rows, sent, received):
        saved.way_back = received, sent
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(saved, gradient):
        return Exchange.apply(gradient, *saved.way_back), None, None
