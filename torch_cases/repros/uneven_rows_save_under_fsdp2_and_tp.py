"""DCP misplaces the shards of a weight that tensor parallelism and then FSDP2 split unevenly.

Of 7 rows over 2 x 3 ranks, FSDP2 gives the ranks 2, 1, 2, 1, 0 and 1. DTensor works out
2, 1, 2, 1, 1 and 0 instead. It is so for 6n + 1 rows, and for GPT-2's 50,257 over 2 x 8.
A load into the same layout raises nothing, and leaves the last row as it was.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 6 uneven_rows_save_under_fsdp2_and_tp.py
"""

import shutil
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")
mesh = init_device_mesh(device.type, (3, 2), mesh_dim_names=("dp", "tp"))
folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
dist.broadcast_object_list(folder)

try:
    for rows in (9, 7):
        layer = torch.nn.Linear(1, rows, bias=False, device=device)
        right = layer.weight.data.copy_(torch.arange(1.0, rows + 1)[:, None]).flatten().tolist()
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
        dcp.save(layer.state_dict(), checkpoint_id=f"{folder[0]}/{rows}")
        whole = {"weight": torch.zeros(rows, 1)}
        dcp.load(whole, checkpoint_id=f"{folder[0]}/{rows}")
        got = whole["weight"].flatten().tolist()
        assert got == right, f"{rows} rows after a save and a load: {got}, expected {right}."
finally:
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])
