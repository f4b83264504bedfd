"""DCP saves one rank's copy of a plain tensor, so all ranks load one rank's BatchNorm statistics.

That is intended, although nothing warns that the copies differed. So this script passes.

Seen on Torch 2.13.0, on CPU. Run:
torchrun --standalone --nproc-per-node 2 batch_norm_keeps_one_ranks_statistics.py
"""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
if not dist.is_initialized():
    dist.init_process_group("gloo")


def means_by_rank(norm):
    means = [None, None]
    dist.all_gather_object(means, norm.running_mean.item())
    return means


saved, loaded = (torch.nn.BatchNorm1d(1, momentum=1.0) for _ in range(2))
saved(torch.full((2, 1), 1.0 + 2 * dist.get_rank()))
means = means_by_rank(saved)
assert means == [1, 3], f"Running means by rank before the save: {means}, expected [1, 3]."
with tempfile.TemporaryDirectory() as own:
    folders = [own]
    dist.broadcast_object_list(folders)
    dcp.save({"norm": saved.to(device)}, checkpoint_id=folders[0])
    dcp.load({"norm": loaded.to(device)}, checkpoint_id=folders[0])
    means = means_by_rank(loaded)
assert means in ([1, 1], [3, 3]), f"Running means after a load: {means}, expected one rank's twice."
