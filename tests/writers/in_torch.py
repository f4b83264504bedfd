"""What the scripts for Torch and its libraries share."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from loaded import OUT


def load(path):
    return torch.load(path, weights_only=False)  # this very script wrote it


def load_dcp(folder):
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else 0
        for name, entry in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def _rank(rank, function, store, count):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=count)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function):
    arguments = function, OUT / f".{function.__name__}-{count}", count
    torch.multiprocessing.start_processes(_rank, arguments, count, start_method="fork")


def on_two_ranks(function):
    on_ranks(2, function)
