"""dcp.async_save raises on the state of torchao's AdamW8bit. dcp.save takes it.

Seen on torchao 0.18.0 with Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 1 background_save_takes_8_bit_state.py
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchao.optim import AdamW8bit

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # so the step needs no compiler
if not dist.is_initialized():
    dist.init_process_group("gloo")

weight = torch.nn.Parameter(torch.ones(4096))  # a smaller one keeps fp32 state
optimizer = AdamW8bit([weight])
weight.sum().backward()
optimizer.step()
with tempfile.TemporaryDirectory() as folder:
    dcp.save(optimizer.state[weight], checkpoint_id=f"{folder}/now")
    dcp.async_save(optimizer.state[weight], checkpoint_id=f"{folder}/later").result()
