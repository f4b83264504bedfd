"""Before Torch 2.12, a pipeline's first step draws more random numbers than the later ones.

It runs the model once more to find the shapes. So a resumed run gets other dropout masks.

Seen on Torch 2.8.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 shape_inference_draws_nothing.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()

layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout() if rank == 1 else nn.Identity())
stage = PipelineStage(layers.to(device), rank, 2, device)
if device.type == "cpu":  # older versions' greetings between stages fail over gloo
    stage._get_init_p2p_neighbors_ops = list
schedule = ScheduleGPipe(stage, 4, lambda y, _: y.sum())
ones, draws = torch.ones(8, 4, device=device), []
for _ in range(3):
    torch.manual_seed(0)
    schedule.step(*[ones] if rank == 0 else [], target=ones)
    draws.append(torch.rand(4, device=device).tolist())
assert draws[1] == draws[2], "From one seed, steps 2 and 3 draw the same: False, expected True."
assert draws[0] == draws[1], "From one seed, steps 1 and 2 draw the same: False, expected True."
