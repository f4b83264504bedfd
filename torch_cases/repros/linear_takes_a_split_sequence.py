"""A linear layer raises on a DTensor that is split along the sequence, as LoRA's first one gets.

Its matmul flattens the batch and the sequence, which DTensor allows only if the batch is split.

Seen on Torch 2.11.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 linear_takes_a_split_sequence.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (2,))
weight = distribute_tensor(torch.ones(1, 3, device=device), mesh, [Replicate()])

for axis in (0, 1):
    x = distribute_tensor(torch.ones(2, 4, 3, device=device), mesh, [Shard(axis)])
    got = torch.nn.functional.linear(x, weight).full_tensor().sum().item()
    assert got == 24, f"The outputs' sum with axis {axis} split: {got}, expected 24."
