"""Before Torch 2.10, div_ leaves a Partial DTensor as it was. In 2.10, it raises.

A pipeline divides gradients by its micro-batches so, and a sequence-parallel norm's is Partial.

Seen on Torch 2.9.1, on CPU. Run:
torchrun --standalone --nproc-per-node 2 partial_gradient_divides_in_place.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (2,))

for placement, own in ((Replicate(), 8.0), (Partial(), 4.0)):
    gradient = DTensor.from_local(torch.full((2,), own, device=device), mesh, [placement])
    gradient.div_(4)
    got = gradient.full_tensor()[0].item()
    assert got == 2, f"A {placement!r} gradient of 8 over 4: {got}, expected 2.0."
