"""Trains in several layouts on forked ranks, and writes down what `Holdings` says on each rank.

A script's arguments are a folder, and the names of its layouts. Each takes two steps.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from sameloss.common.state.dtypes import dtype_of
from sameloss.common.state.keys import Role
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.object_search import Search
from sameloss.torch_cases.backend.live.reader import READER

FOLDER, STEPS = Path(sys.argv[1]), (1, 2)
WEIGHTS = Role.PARAMETER, Role.BUFFER


def copies(helds):
    return [
        (h.key, h.region, h.part.shape, dtype_of(h.values), h.values.double().clone().numpy())
        for h in helds
    ]


class Listener:
    """Reads the weights at each moment at which `check` reads anything, and all at an update."""

    def __init__(self):
        self.seen = {"events": [], "losses": [], "weights": [], "updates": []}
        self._first = []

    def __getattr__(self, name):
        return lambda *_: None

    def forward(self, layer, inputs, training, autocast):
        if training:
            self._first = self._first or [layer]
            self._note("forward")

    def backward(self, loss):
        self.seen["losses"] += [] if loss is None else [loss.item()]
        list(self._note("backward").accumulated())

    def update_starts(self, optimizer):
        if not self._first:  # it only fills the optimizer
            return
        holdings = self._note("update")
        found = [*holdings.weights(*WEIGHTS), *holdings.slots(), *holdings.gradients()]
        self.seen["updates"].append(copies(found))
        self.seen["types"] = READER.models.computes_in(holdings.models[0][1])

    def update_continues(self):
        self.seen["updates"][-1] += copies(self._holdings().gradients())

    def update_ends(self):
        if self._first:
            self._note("end")

    def _holdings(self):
        objects = Inventory([READER], Search([READER]).run(whole=True))
        objects.called(*self._first)
        (holdings,) = objects.holdings()
        return holdings

    def _note(self, event):
        holdings = self._holdings()
        self.seen["events"].append(event)
        self.seen["weights"].append(copies(holdings.weights(Role.PARAMETER)))
        return holdings


def run_rank(name, train, rank, world):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    store, limit = f"file://{FOLDER}/{name}.store", timedelta(seconds=60)
    dist.init_process_group("gloo", store, limit, world, rank)
    listener = Listener()
    READER.hooks.install(lambda: listener)
    torch.manual_seed(0)
    train()
    (FOLDER / f"{name}.{rank}.pickle").write_bytes(pickle.dumps(listener.seen))
    dist.barrier()


def run(layouts):
    """`layouts` has the number of ranks and the training of each, by name."""
    for name in sys.argv[2:]:
        world, train = layouts[name]
        children = []
        for rank in range(world):
            if child := os.fork():
                children.append(child)
                continue
            status = 0
            try:
                run_rank(name, train, rank, world)
            except Exception:
                (FOLDER / f"{name}.{rank}.error").write_text(traceback.format_exc())
                status = 1
            for helper in multiprocessing.active_children():  # Megatron's saves leave one
                helper.kill()
            os._exit(status)
        while children:
            child, status = os.wait()
            children.remove(child)
            for other in children if status else ():  # they would wait for it
                os.kill(other, signal.SIGKILL)
