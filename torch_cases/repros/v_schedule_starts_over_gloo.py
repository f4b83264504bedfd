"""Before Torch 2.12, a V-shaped schedule raises over gloo, since a rank sends to itself.

Seen on Torch 2.8.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 v_schedule_starts_over_gloo.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank, stages = dist.get_rank(), []

for number in (rank, 3 - rank):
    layer = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.ones_(layer.weight)
    stages.append(PipelineStage(layer, number, 4, device))
schedule = ScheduleZBVZeroBubble(stages, 4, lambda y, _: y.sum())
ones, losses = torch.ones(32, 1, device=device), []
schedule.step(*[ones] if rank == 0 else [], target=ones, losses=losses)
got, right = [loss.item() for loss in losses], [8.0] * 4 if rank == 0 else []
assert got == right, f"Losses of a V-shaped pipeline: {got}, expected {right}."
