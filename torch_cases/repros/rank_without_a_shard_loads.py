"""dcp.load fails on a rank that has no shard of some ShardedTensor, as FSDP1 has of a single row.

The planner drops that tensor, misses its key, and so takes the checkpoint for one of Torch 2.3.
It then looks for each dictionary of plain values, such as a scheduler's state, as one item.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 rank_without_a_shard_loads.py
"""

import shutil
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

if not dist.is_initialized():
    dist.init_process_group("gloo")
rank = dist.get_rank()
folder = [tempfile.mkdtemp() if rank == 0 else ""]
dist.broadcast_object_list(folder)

own = [Shard.from_tensor_and_offsets(torch.ones(1, 4), [0, 0], 0)] if rank == 0 else []
state = {"row": init_from_local_shards(own, 1, 4), "scheduler": {"last_epoch": 3}}
try:
    dcp.save(state, checkpoint_id=folder[0])
    for planner in (dcp.DefaultLoadPlanner(flatten_sharded_tensors=False), None):
        dcp.load(state, checkpoint_id=folder[0], planner=planner)
finally:
    if rank == 0:
        shutil.rmtree(folder[0])
