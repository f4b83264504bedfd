"""`torch.compile` raises when it splits the result of a functional collective by new sizes.

Expert parallelism does so in every step: the all-to-all gives an `AsyncCollectiveTensor`, which is
split by each expert's count of tokens. The second set of counts makes the shapes dynamic.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 1 compile_splits_a_collectives_result.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")


def experts(tokens, counts):
    return torch.cat([2 * run for run in tokens.split(counts)])


for is_sent in (False, True):
    torch.compiler.reset()
    compiled = torch.compile(experts, backend="aot_eager")
    for counts in ([2, 3], [4, 2]):
        tokens = torch.ones(sum(counts), 3, device=device, requires_grad=True)
        if is_sent:
            sizes = [len(tokens)]
            tokens = all_to_all_single_autograd(tokens, sizes, sizes, dist.group.WORLD)
        try:
            got = compiled(tokens, counts).sum().item()
        except AssertionError as error:
            raise RuntimeError(f"torch.compile, with counts of {counts}: {error}") from error
        assert got == 6 * sum(counts), f"The sum for {counts}: {got}, expected {6 * sum(counts)}."
