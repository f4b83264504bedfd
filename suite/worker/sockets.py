"""Setting options on sockets that a framework opens in C++ and gives no handle to."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sameloss.suite.backend.context import RankContext


@contextmanager
def tuning_new_sockets(context: RankContext) -> Iterator[None]:
    before = _sockets()
    yield
    for descriptor in (fd for inode, fd in _sockets().items() if inode not in before):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as each:
            # Paddle's store writes a request in pieces, and each would wait 40 ms for an ACK.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and not context.spans_hosts:  # it would take callers on every interface
                each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _sockets() -> dict[int, int]:
    """This process's sockets: descriptors by inode."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[status.st_ino] = descriptor
    return found
