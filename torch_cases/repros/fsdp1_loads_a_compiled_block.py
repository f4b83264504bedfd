"""FSDP1 cannot load its own state if a block inside it is compiled.

Below an FSDP unit, get_model_state_dict leaves `_orig_mod.` in the names, and set_model_state_dict
looks for them without it.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 fsdp1_loads_a_compiled_block.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")

for compiled in (False, True):
    block = nn.Linear(2, 2, bias=False, device=device)
    block = torch.compile(block, backend="eager") if compiled else block
    options = {"device_id": device, "use_orig_params": True}
    layers = FullyShardedDataParallel(block, **options), nn.Linear(2, 2, device=device)
    model = FullyShardedDataParallel(nn.Sequential(*layers), **options)
    state = get_model_state_dict(model)
    try:
        set_model_state_dict(model, state)
    except RuntimeError as error:
        raise RuntimeError(f"With compiled={compiled}: {error}") from error
