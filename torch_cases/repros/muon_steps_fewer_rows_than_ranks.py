"""Under FSDP2, Muon raises on a matrix with fewer rows than ranks, such as one of LoRA's.

Its update is replicated, and DTensor finds no way to add that in place to a tensor with an empty
shard. AdamW steps the same matrix.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 muon_steps_fewer_rows_than_ranks.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

for rows in (mesh.size(), mesh.size() - 1):
    for kind in (torch.optim.AdamW, torch.optim.Muon):
        layer = torch.nn.Linear(4, rows, bias=False, device=device)
        torch.nn.init.zeros_(layer.weight)
        fully_shard(layer, mesh=mesh)
        layer(torch.ones(4, device=device)).sum().backward()
        try:
            kind(layer.parameters(), lr=0.1).step()
        except RuntimeError as error:
            raise RuntimeError(f"{kind.__name__} with rows={rows}: {error}") from error
        moved = bool((layer.weight.full_tensor() < 0).all())
        assert moved, f"Whether {kind.__name__} moved all of {rows} rows: False, expected True."
