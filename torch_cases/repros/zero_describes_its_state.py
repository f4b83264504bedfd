"""get_optimizer_state_dict raises on a ZeroRedundancyOptimizer, so DCP cannot save one.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 zero_describes_its_state.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

layer = torch.nn.Linear(2, 2, device=device)
for optimizer in (
    torch.optim.Adam(layer.parameters()),
    ZeroRedundancyOptimizer(layer.parameters(), torch.optim.Adam),
):
    layer(torch.ones(2, device=device)).sum().backward()
    optimizer.step()
    state = get_optimizer_state_dict(layer, optimizer)["state"]
    assert state, f"Whether {type(optimizer).__name__} has some state: False, expected True."
