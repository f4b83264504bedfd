"""dcp.async_save raises on a ShardedTensor, which is how FSDP1 gives its state. dcp.save takes one.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 1 background_save_takes_sharded_tensors.py
"""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

if not dist.is_initialized():
    dist.init_process_group("gloo")

state = {
    "weight": init_from_local_shards([Shard.from_tensor_and_offsets(torch.ones(2), [0], 0)], 2)
}
with tempfile.TemporaryDirectory() as folder:
    dcp.save(state, checkpoint_id=f"{folder}/now")
    dcp.async_save(state, checkpoint_id=f"{folder}/later").result()
