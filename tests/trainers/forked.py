"""Forks the ranks of a trainer that `check` will kill, so that they share one import."""

import os
import socket

_holders = []


def fork_torch_ranks(world):
    """Return this process's rank, in a new process group."""
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    address, descriptor = listener.getsockname(), listener.detach()
    rank = next((each for each in range(1, world) if not os.fork()), 0)
    store = dist.TCPStore(*address, world, rank == 0, master_listen_fd=descriptor)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    return rank


def fork_a_paddle_rank():
    """Return this process's rank among two, with the variables that Paddle's launcher sets."""
    _holders.extend(socket.socket() for _ in range(2))
    for holder in _holders:  # it keeps other jobs off the port, and lets Paddle listen there
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    endpoints = ["{}:{}".format(*holder.getsockname()) for holder in _holders]
    rank = int(not os.fork())
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM="2",
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_MASTER=endpoints[0],
    )
    return rank
