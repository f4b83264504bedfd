"""In Torch 2.9, any pipeline aborts over gloo: a stage receives an int64 greeting into a float32.

Seen on Torch 2.9.1, on CPU. Run:
torchrun --standalone --nproc-per-node 2 pipeline_starts_over_gloo.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()

layer = torch.nn.Linear(1, 1, bias=False, device=device)
torch.nn.init.ones_(layer.weight)
schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, device), 4, lambda y, _: y.sum())
ones, losses = torch.ones(32, 1, device=device), []
schedule.step(*[ones] if rank == 0 else [], target=ones, losses=losses)
got, right = [loss.item() for loss in losses], [8.0] * 4 if rank == 1 else []
assert got == right, f"Losses of a pipeline: {got}, expected {right}."
