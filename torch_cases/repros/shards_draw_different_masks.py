"""On a CPU, dropout draws the same mask for each shard of a DTensor.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 shards_draw_different_masks.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, _random

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (2,))

torch.manual_seed(0)
_random.manual_seed(0, mesh)  # this starts the tracker, where there is one
ones = DTensor.from_local(torch.ones(64, device=device), mesh, [Shard(0)])
first, second = torch.nn.functional.dropout(ones).full_tensor().chunk(2)
same = torch.equal(first, second)
assert not same, "Whether the two shards' masks are equal: True, expected False."
