"""Before Torch 2.9, Adam(fused=True) raises on the DTensors of two meshes.

Seen on Torch 2.8.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 fused_adam_spans_meshes.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (1, 2), mesh_dim_names=("dp", "tp"))

weights = []
for each in (mesh["dp"], mesh):
    ones = DTensor.from_local(torch.ones(2, device=device), each, [Replicate()] * each.ndim)
    weights.append(torch.nn.Parameter(ones))
    weights[-1].grad = torch.ones_like(ones)
torch.optim.Adam(weights, 0.25, fused=True).step()
got = [weight.mean().item() for weight in weights]
assert got == [0.75, 0.75], f"Weights after a fused step: {got}, expected [0.75, 0.75]."
