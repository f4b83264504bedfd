"""Forks the ranks of one layout after another, and keeps what `check`'s reader sees in each.

So Paddle is imported once. The script's argument is a folder for the ranks to meet in. Each line of
its input has a folder and the words of a layout, and it answers with 0 if every rank ended well.
"""

import itertools
import json
import math
import os
import pickle
import re
import signal
import sys
import traceback
from pathlib import Path

import paddle.distributed as dist

from sameloss.common.state.keys import Role
from sameloss.paddle_cases.backend import BACKEND
from sameloss.suite.check.probe.inventory import Inventory
from sameloss.suite.check.probe.object_search import Search
from sameloss.suite.check.probe.values import leaves

READER, JOBS, words = BACKEND.reader(), itertools.count(1), []
BACKEND.bridge(Path(sys.argv[1]))
ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def size(axis):
    return int(next((w[len(axis) :] for w in words if re.fullmatch(rf"{axis}\d", w)), 1))


class Listener:
    """Builds the holdings at each moment at which `check` does, and keeps those of each update."""

    def __init__(self):
        self.events, self.updates = [], []

    def __getattr__(self, _):
        return lambda *_: None

    def holdings(self):
        (held,) = Inventory([READER], Search([READER]).run(whole=True)).holdings()
        return held

    def forward(self, layer, inputs, training, autocast):
        list(self.holdings().weights(Role.BUFFER))
        first = list(leaves(inputs))
        self.events.append(("forward", len(first[0]) if first else 0))

    def backward(self, loss):
        list(self.holdings().accumulated())
        self.events.append(("backward", loss is not None))

    def update_starts(self, optimizer):
        held = self.holdings()
        found = [*held.weights(Role.PARAMETER), *held.slots(), *held.gradients()]
        self.updates.append([(h.key, h.region, h.part.shape, array(h.values)) for h in found])
        self.events.append(("update", None))

    def update_ends(self):
        self.events.append(("end", None))


def array(tensor):
    return tensor.astype("float32").numpy().copy()


def as_paddle_has_it(model, optimizer):
    """Read one process's state with nothing of ours, for a reference."""
    found = {}
    for name, each in model.named_parameters():
        found[name, "parameter", ""], found[name, "gradient", ""] = array(each), array(each.grad)
        for slot, tensors in optimizer._accumulators.items():
            found[name, "slot", slot] = array(tensors[each.name])
    return found


def serve(train):
    for line in sys.stdin:
        print(launch(train, *json.loads(line)), file=ANSWERS, flush=True)


def launch(train, folder, layout):
    words[:] = layout
    world = math.prod(map(size, ("tp", "pp", "sharding", "dp", "mp")))
    endpoints = [f"127.0.0.1:{next(JOBS)}"] * world  # they only name the job, and count its ranks
    running = {_start(train, Path(folder), rank, endpoints) for rank in range(world)}
    failure = 0
    while running:
        ended, status = os.wait()
        running.remove(ended)
        failure = failure or status
        for each in running if status else ():
            os.kill(each, signal.SIGKILL)
    return failure


def _start(train, folder, rank, endpoints):
    if child := os.fork():
        return child
    try:
        signal.alarm(300)
        with (folder / f"{rank}.log").open("w") as log:
            os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_RANK_IN_NODE=str(rank),
            PADDLE_TRAINERS_NUM=str(len(endpoints)),
            PADDLE_CURRENT_ENDPOINT=endpoints[rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        )
        dist.parallel._global_parallel_env = None  # an import may have read the parent's
        listener = Listener()
        if "reference" not in words:
            READER.hooks.install(lambda: listener)
        train(folder, listener)
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps((listener.events, listener.updates)))
        if len(endpoints) > 1:
            dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
