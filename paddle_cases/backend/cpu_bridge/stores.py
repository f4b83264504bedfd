"""The TCP store through which the ranks of one gloo group find each other."""

import os
from typing import Any

from paddle.base import core

from sameloss.suite.backend.context import RankContext, reserve_port
from sameloss.suite.worker.sockets import tuning_new_sockets

STORE_SECONDS = 3600  # the phase's own time limit comes first
STORE_FILES = 16  # more than its event loop, its listener and its own connection take


def meet(context: RankContext, name: str, serves: bool) -> Any:
    if not serves:
        address, _, port = context.receive(name).partition(":")
        return _open(context, address, int(port), serves)
    with reserve_port(context.address) as holder:
        address, port = holder.getsockname()
        store = _open(context, address, int(port), serves)
    # Publish only once the server listens: a client that comes too early sleeps for three seconds.
    context.publish(name, f"{address}:{port}")
    return store


def _open(context: RankContext, address: str, port: int, serves: bool) -> Any:
    # Out of files, a store aborts or tries again until its time is up. Here it is a plain error.
    for descriptor in [os.open(os.devnull, os.O_RDONLY) for _ in range(STORE_FILES)]:
        os.close(descriptor)
    with tuning_new_sockets(context):
        return core.TCPStore(address, port, serves, 0, STORE_SECONDS)
