"""A foreach step, the default on a GPU, raises if a group has both plain tensors and DTensors.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 foreach_takes_plain_and_distributed_tensors.py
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

for foreach in (False, True):
    ones = torch.ones(2, device=device)  # DTensor would treat one element as a scalar
    distributed = DTensor.from_local(ones.clone(), mesh, [Replicate()])
    weights = [torch.nn.Parameter(ones), torch.nn.Parameter(distributed)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(weights, 0.25, foreach=foreach).step()
    got, right = [weight.mean().item() for weight in weights], [0.75, 0.75]
    assert got == right, f"Weights after a step with foreach={foreach}: {got}, expected {right}."
