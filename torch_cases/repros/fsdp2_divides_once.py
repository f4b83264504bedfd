"""On a mesh of one rank, FSDP2 applies its divide factor twice if it is made to reduce by a sum.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 1 fsdp2_divides_once.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

for force_sum in (False, True):
    layer = torch.nn.Linear(1, 2, bias=False, device=device)
    fully_shard(layer, mesh=init_device_mesh(device.type, (1,)))
    layer.set_gradient_divide_factor(4)
    layer.set_force_sum_reduction_for_comms(force_sum)
    layer(torch.ones(1, device=device)).sum().backward()
    got = layer.weight.grad.to_local()[0].item()
    what = f"A gradient of 1 over 4, on one rank with force_sum={force_sum}"
    assert got == 0.25, f"{what}: {got}, expected 0.25."
