"""Forks a trainer's second rank, so that both ranks share one import of the framework."""

import ctypes
import os
import signal
import sys
from contextlib import contextmanager

PR_SET_PDEATHSIG = 1


@contextmanager
def two_ranks():
    """Give each process its rank. Rank 0 waits for rank 1, which never outlives it."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    parent, child = os.getpid(), os.fork()
    if not child:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it was killed before that call
            os._exit(1)
    yield 0 if child else 1
    if child and os.waitpid(child, 0)[1]:
        sys.exit("rank 1 failed")
