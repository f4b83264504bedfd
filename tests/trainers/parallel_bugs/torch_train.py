"""Trains the Torch model in one of the layouts, maybe with a bug. See `--help`."""

import socket

import recipe
import torch
import torch.distributed as dist
from forking import forked
from torch_data import Context, Ddp, Fsdp, Zero
from torch_experts import AllReduce, AllToAll
from torch_model import MLPS, OneProcess
from torch_pipeline import Pipeline
from torch_tensor import ByHand, DTensors

LAYOUTS = {
    "one": OneProcess,
    "ddp": Ddp,
    "fsdp": Fsdp,
    "zero": Zero,
    "dtensor": DTensors,
    "tensor-by-hand": ByHand,
    "pipeline": Pipeline,
    "context": Context,
    "experts-all-to-all": AllToAll,
    "experts-all-reduce": AllReduce,
}


def train(options, rank):
    torch.manual_seed(options.seed)
    trainer = LAYOUTS[options.layout](options, rank)
    for step in range(options.steps):
        batch = recipe.global_batch(options.seed, step, options.seed)
        loss = trainer.train(*map(torch.from_numpy, batch))
        if rank == 0:
            print(f"step {step + 1} loss {loss:.7f}", flush=True)


def train_on_two_ranks(options):
    listener = socket.create_server(("127.0.0.1", 0))
    address, descriptor = listener.getsockname(), listener.detach()
    with forked(recipe.RANKS) as rank:
        store = dist.TCPStore(*address, recipe.RANKS, rank == 0, master_listen_fd=descriptor)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=recipe.RANKS)
        train(options, rank)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    chosen = recipe.read_options(LAYOUTS, MLPS)
    torch.set_num_threads(1)
    if chosen.layout == "one":
        train(chosen, 0)
    else:
        train_on_two_ranks(chosen)
