"""SGD(fused=True) raises on a DTensor, and so under FSDP2.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 fused_sgd_takes_distributed_tensors.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (2,))

for distributed in (False, True):
    ones = torch.ones(2, device=device)  # DTensor would treat one element as a scalar
    if distributed:
        ones = DTensor.from_local(ones, mesh, [Replicate()])
    weight = torch.nn.Parameter(ones)
    weight.grad = ones.clone()
    torch.optim.SGD([weight], 0.25, fused=True).step()
    got, what = [weight.mean().item()], f"A weight with distributed={distributed}"
    assert got == [0.75], f"{what}, after a fused step: {got}, expected [0.75]."
