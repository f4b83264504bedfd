"""Under FSDP2, an embedding that feeds a compiled block gets a gradient of zero, with no error.

Tensor parallelism gives the embedding's output as an AsyncCollectiveTensor, and the gradient of
such an input is lost. Without FSDP2, the backward pass raises. Torch 2.11 is right.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 compiled_block_passes_its_gradient.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, init_device_mesh, parallel

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (1, 2), mesh_dim_names=("dp", "tp"))

for compiled in (False, True):
    table, block = nn.Embedding(4, 2, device=device), nn.Linear(2, 2, bias=False, device=device)
    nn.init.ones_(block.weight)
    rowwise = parallel.RowwiseParallel(input_layouts=Replicate())
    parallel.parallelize_module(table, mesh["tp"], rowwise)
    block = torch.compile(block, backend="aot_eager") if compiled else block  # or Inductor
    model = nn.Sequential(table, block)
    for module in (block, model):
        fully_shard(module, mesh=mesh["dp"])
    model(torch.arange(4, device=device)).sum().backward()
    got = table.weight.grad.full_tensor().sum().item()
    assert got == 16, f"The embedding's gradient with compiled={compiled}: {got}, expected 16."
