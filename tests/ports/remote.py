"""Keeps each framework in a process of its own, in which a test calls that framework's objects."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples/ports"
# What a trainer's interpreter need not have.
ABSENT = ("autograd", "ml_dtypes", "msgspec", "parameterized", "rich")
_OBJECTS = []


class Remote:
    """Stands for the module `in_FRAMEWORK`, or for a `Run` that one of its functions returned."""

    def __init__(self, pool, index):
        self._pool, self._index = pool, index

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments, **keywords):
        job = self._pool.submit(_call, self._index, name, arguments, keywords)
        index, result = job.result(timeout=300)
        return Remote(self._pool, index) if index else result


@contextmanager
def process_of(framework, absent=ABSENT):
    other = {"torch": "paddle", "paddle": "torch"}[framework]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_start, framework, (other, *absent))
        (process,) = pool._processes.values()
        try:
            yield Remote(pool, 0)
        finally:
            process.kill()  # or leaving the pool would wait for one that hangs


def _start(framework, absent):
    sys.modules.update(dict.fromkeys(absent))  # so that importing one fails
    # A spawned process takes its parent's path, which lacks what a stand-in for a device adds.
    sys.path += [str(EXAMPLES), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    _OBJECTS.append(f"ports.in_{framework}")
    importlib.import_module(_OBJECTS[0])


def _call(index, name, arguments, keywords):
    owner = _OBJECTS[index] if index else importlib.import_module(_OBJECTS[0])
    result = getattr(owner, name)(*arguments, **keywords)
    if name == "close":
        _OBJECTS[index] = None
    if type(result).__name__ != "Run":
        return None, result
    _OBJECTS.append(result)
    return len(_OBJECTS) - 1, None
