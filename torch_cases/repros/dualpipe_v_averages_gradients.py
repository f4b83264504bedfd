"""In Torch 2.9, DualPipeV sums some stages' gradients over the micro-batches, and never divides.

Seen on Torch 2.9.1, on CPU. Run:
torchrun --standalone --nproc-per-node 2 dualpipe_v_averages_gradients.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleDualPipeV

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, stages = dist.get_rank(), []

for number in (rank, 3 - rank):
    layer = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.ones_(layer.weight)
    stages.append(PipelineStage(layer, number, 4, device))
    if device.type == "cpu":  # older versions' greetings between stages fail over gloo
        stages[-1]._get_init_p2p_neighbors_ops = list
schedule = ScheduleDualPipeV(stages, 4, lambda y, _: y.sum())
ones = torch.ones(32, 1, device=device)
schedule.step(*[ones] if rank == 0 else [], target=ones)
largest = max(stage.submod.weight.grad.item() for stage in stages)
assert largest == 8, f"Mean of four micro-batches' gradients of 8: {largest}, expected 8.0."
