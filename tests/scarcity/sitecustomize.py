"""Lowers a real limit in one process, just before it needs the resource.

SCARCE is `LIMIT EVENT FUNCTION`: the limit drops to 0 at an audit event within that function. A
limit on the whole command would strike wherever the user's other processes happen to make it.
"""

import ctypes
import os
import resource
import sys
import threading

SYS_ADMIN, SYS_RESOURCE, NOBODY = 21, 24, 65534


def count_as_a_user():
    """The kernel waives the limit on processes for a real id of 0, and for two capabilities."""
    os.setresuid(NOBODY, 0, 0)
    libc, header, sets = (
        ctypes.CDLL(None),
        (ctypes.c_uint32 * 2)(0x20080522),
        (ctypes.c_uint32 * 6)(),
    )
    libc.capget(header, sets)
    sets[0] &= ~(1 << SYS_ADMIN | 1 << SYS_RESOURCE)
    libc.capset(header, sets)


def lower(limit):
    if limit == "NPROC" and os.getuid() == 0:
        count_as_a_user()
    which = getattr(resource, f"RLIMIT_{limit}")
    resource.setrlimit(which, (0, resource.getrlimit(which)[1]))


def strike(event, _):
    if event == EVENT:
        frame = sys._getframe()
        while frame := frame.f_back:
            if f"{frame.f_code.co_filename}:{frame.f_code.co_name}".endswith(FUNCTION):
                return lower(LIMIT)
    return None


def start_thread(thread, start=threading.Thread.start):
    sys.audit("thread")  # Python's own event differs from one version to the next
    start(thread)


if "SCARCE" in os.environ:
    LIMIT, EVENT, FUNCTION = os.environ["SCARCE"].split()
    sys.addaudithook(strike)
    threading.Thread.start = start_thread
