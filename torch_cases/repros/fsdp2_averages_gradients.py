"""Before Torch 2.9, FSDP2 over gloo sums the ranks' gradients where it should average them.

Seen on Torch 2.8.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 fsdp2_averages_gradients.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

layer = torch.nn.Linear(1, 2, bias=False, device=device)
fully_shard(layer, mesh=init_device_mesh(device.type, (2,)))
layer(torch.full((1,), 1.0 + 2 * dist.get_rank(), device=device)).sum().backward()
mean = layer.weight.grad.to_local().item()
assert mean == 2, f"Mean of the gradients 1 and 3: {mean}, expected 2.0."
