"""Runs jobs of several ranks in a framework, which is imported once: each job's ranks are forks.

A job is a layout, such as `tp2 pp2`, and calls of the methods of that framework's `Rank`.
"""

import json
import math
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import sameloss
from sameloss.common.checkpoint import portable_shards, store

ROOT = Path(__file__).parents[2]
AXES = ("tp", "pp", "dp", "sharding", "fsdp")
VOCABULARY, BATCH, LENGTH = 22, 24, 4
SECONDS = 120


def size(words, axis):
    return int(next((w[len(axis) :] for w in words if re.fullmatch(rf"{axis}\d", w)), 1))


def tokens(step):
    return np.random.default_rng(step).integers(VOCABULARY, size=(2, BATCH, LENGTH))


@contextmanager
def jobs_of(framework, folder):
    """Yield a function that returns, for each call, what it returned or raised on each rank."""
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    command = [sys.executable, "-m", f"ports.{framework}_ranks", folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as server:

        def run(layout, *calls, status=0):
            own = Path(tempfile.mkdtemp(dir=folder))
            (own / "calls").write_bytes(pickle.dumps(calls))
            print(json.dumps([str(own), layout.split()]), file=server.stdin, flush=True)
            logs = (each.read_text()[-3000:] for each in own.glob("*.log"))
            assert server.stdout.readline() == f"{status}\n", "\n".join(logs)
            ranks = [pickle.loads(each.read_bytes()) for each in sorted(own.glob("*.pickle"))]
            return list(zip(*ranks, strict=True))

        yield run


class BaseRank:
    """A framework's subclass sets `model`, `optimizer` and `mapping`, and has `train`."""

    def __init__(self, folder, words, rank, world):
        self.folder, self.words, self.rank, self.world = folder, words, rank, world

    def save(self, folder, **changes):
        sameloss.save_portable(str(folder).format(self.rank), **self._arguments(changes))

    def load(self, folder, **changes):
        sameloss.load_portable(str(folder).format(self.rank), **self._arguments(changes))

    def only(self, rank, name, *arguments):
        return getattr(self, name)(*arguments) if self.rank == rank else None

    def outcome(self, name, *arguments):
        """Return the exception of a call as its result."""
        keywords = arguments[-1] if isinstance(arguments[-1], dict) else {}
        try:
            return getattr(self, name)(*arguments[: -1 if keywords else None], **keywords)
        except Exception as error:
            return type(error).__name__, str(error)

    def peak(self, name, folder):
        """The most that Python and NumPy hold during a call, in bytes."""
        tracemalloc.start()
        getattr(self, name)(folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def limit_files(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def die_at(self, moment):
        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        if moment == "write":
            portable_shards.write = die
        elif moment == "sync":
            store.sync = die
        else:  # between the two renames
            rename = Path.rename
            Path.rename = lambda path, new: (rename(path, new), die())

    def _arguments(self, changes):
        return {"model": self.model, "optimizer": self.optimizer, "mapping": self.mapping} | changes


def serve(kind, answers):
    for job, line in enumerate(sys.stdin, 1):
        folder, words = json.loads(line)
        world = math.prod(size(words, axis) for axis in AXES)
        running = {_start(kind, job, Path(folder), words, rank, world) for rank in range(world)}
        failure = 0
        while running:
            ended, status = os.wait()
            running.remove(ended)
            failure = failure or int(bool(status))
            for each in running if status else ():  # as a launcher does
                os.kill(each, signal.SIGKILL)
        print(failure, file=answers, flush=True)


def _start(kind, job, folder, words, rank, world):
    if child := os.fork():
        return child
    try:
        signal.alarm(SECONDS)
        with (folder / f"{rank}.log").open("w") as log:
            os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
        own = kind(folder, words, rank, world)
        own.start(job)
        calls = pickle.loads((folder / "calls").read_bytes())
        results = [getattr(own, name)(*arguments) for name, *arguments in calls]
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
        own.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
