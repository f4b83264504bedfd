"""A TCP store for one gloo group to meet at."""

import os
import socket
import stat
from contextlib import suppress
from typing import Any

from paddle.base import core

from sameloss.suite.worker.place import Place, reserve_port

STORE_SECONDS = 3600  # the phase's own time limit comes first


def meet(place: Place, name: str, serves: bool) -> Any:
    if not serves:
        address, _, port = place.receive(name).partition(":")
        return _open(place, address, int(port), serves)
    with reserve_port(place.address) as holder:
        address, port = holder.getsockname()
        store = _open(place, address, int(port), serves)
    # Only now: a client that comes before its server sleeps for three seconds.
    place.publish(name, f"{address}:{port}")
    return store


def _open(place: Place, address: str, port: int, serves: bool) -> Any:
    before = _sockets()
    store = core.TCPStore(address, port, serves, 0, STORE_SECONDS)
    for descriptor in (fd for inode, fd in _sockets().items() if inode not in before):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as each:
            # The store writes a request in pieces, and each would wait 40 ms for an ACK.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and not place.spans_hosts:  # it would take callers on every interface
                each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return store


def _sockets() -> dict[int, int]:
    """This process's sockets: descriptors by inode."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[status.st_ino] = descriptor
    return found
