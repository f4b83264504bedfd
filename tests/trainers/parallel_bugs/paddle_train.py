"""Trains the Paddle model in one of the layouts, maybe with a bug. See `--help`.

Fleet does not run on a CPU by itself, so check two ranks with `--cpu-bridge`.
"""

import os
import socket

import paddle
import recipe
from forking import forked
from paddle_layouts import Data, Pipeline, Sequence, Sharding, Tensor, summed
from paddle_model import OneProcess

LAYOUTS = {
    "one": OneProcess,
    "data": Data,
    "sharding": Sharding,
    "tensor": Tensor,
    "sequence": Sequence,
    "pipeline": Pipeline,
}


def train(options, rank):
    paddle.seed(options.seed)
    trainer = LAYOUTS[options.layout](options, rank)
    for step in range(options.steps):
        loss = trainer.train(*map(paddle.to_tensor, trainer.batch(step)))
        if rank == 0:
            print(f"step {step + 1} loss {loss:.7f}", flush=True)


def train_on_two_ranks(options):
    holders = [socket.socket() for _ in range(recipe.RANKS)]
    for holder in holders:  # it keeps other jobs off the port, and lets Paddle listen there
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
    endpoints = ["{}:{}".format(*holder.getsockname()) for holder in holders]
    with forked(recipe.RANKS) as rank:
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINERS_NUM=str(recipe.RANKS),
            PADDLE_CURRENT_ENDPOINT=endpoints[rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            PADDLE_MASTER=endpoints[0],
            PADDLE_DISTRI_BACKEND="gloo",
        )
        train(options, rank)
        summed(0)  # neither rank leaves while the other needs it


if __name__ == "__main__":
    chosen = recipe.read_options(LAYOUTS, ["plain", "tied"])
    paddle.set_device("cpu")
    if chosen.layout == "one":
        train(chosen, 0)
    else:
        train_on_two_ranks(chosen)
