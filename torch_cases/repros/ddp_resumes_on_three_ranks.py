"""On three or more ranks, DDP's first step in a process sums gradients in another order.

DDP regroups its buckets after that step, so a resumed run rounds differently from one that went on.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 3 ddp_resumes_on_three_ranks.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

torch.manual_seed(dist.get_rank())
x = torch.randn(4, 16).to(device)
for keeps_buckets in (True, False):
    layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device)
    model, gradients = DistributedDataParallel(layers, find_unused_parameters=keeps_buckets), []
    for _ in range(2):  # the same weights and inputs, twice
        model.zero_grad()
        model(x).square().sum().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in layers.parameters()]))
    what = f"Whether two steps give the same gradients, with find_unused_parameters={keeps_buckets}"
    assert torch.equal(*gradients), f"{what}: False, expected True."
