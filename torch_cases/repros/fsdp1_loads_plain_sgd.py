"""FSDP1 cannot load its own flattened state of SGD with no momentum.

Such an optimizer keeps nothing for a parameter, and FSDP1 takes that for an error. It loads
with `use_orig_params`, or without `flatten_optimizer_state_dict`.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 fsdp1_loads_plain_sgd.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.fsdp import FullyShardedDataParallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
options = dsd.StateDictOptions(flatten_optimizer_state_dict=True)

for momentum in (0.9, 0.0):
    model = FullyShardedDataParallel(torch.nn.Linear(2, 2, device=device), device_id=device)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    model(torch.ones(2, device=device)).sum().backward()
    sgd.step()
    sgd.zero_grad()
    state = dsd.get_optimizer_state_dict(model, sgd, options=options)
    try:
        dsd.set_optimizer_state_dict(model, sgd, state, options=options)
    except RuntimeError as error:
        raise RuntimeError(f"With momentum={momentum}: {error}") from error
