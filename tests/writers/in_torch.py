"""What the scripts for Torch and its libraries share."""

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


def _rank(rank, function, store):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    function(rank)
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(function):
    store = OUT / f".{function.__name__}"
    torch.multiprocessing.start_processes(_rank, (function, store), 2, start_method="fork")
