"""Forks a trainer's other ranks, so that all share one import of the framework."""

import ctypes
import os
import signal
import sys
from contextlib import contextmanager

PR_SET_PDEATHSIG = 1


@contextmanager
def forked(ranks):
    """Give each process its rank. Rank 0 waits for the others, which never outlive it."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    parent, rank, children = os.getpid(), 0, []
    for other in range(1, ranks):
        if not (child := os.fork()):
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:  # it was killed before that call
                os._exit(1)
            rank, children = other, []
            break
        children.append(child)
    yield rank
    if any(os.waitpid(child, 0)[1] for child in children):
        sys.exit("a rank failed")
