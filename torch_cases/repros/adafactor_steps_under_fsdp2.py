"""Adafactor raises in its first step under FSDP2. Before Torch 2.10, it takes a wrong step.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 adafactor_steps_under_fsdp2.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

got, right = [], [0.75, 0.75]
for sharded in (False, True):
    layer = torch.nn.Linear(4, 4, bias=False, device=device)
    torch.nn.init.ones_(layer.weight)
    if sharded:
        fully_shard(layer, mesh=init_device_mesh(device.type, (2,)))
    layer(torch.ones(4, device=device)).sum().backward()
    torch.optim.Adafactor(layer.parameters(), lr=0.25).step()
    weight = layer.weight.full_tensor() if sharded else layer.weight
    got.append(round(weight.mean().item(), 4))
assert got == right, f"Weights after a step, plain and sharded: {got}, expected {right}."
