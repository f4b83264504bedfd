"""Makes a warm process cheaper to fork, by moving its memory to huge pages.

A fork copies one table entry for each page, and an exit frees each again. A huge page stands for
512 small ones. A rank that writes to one still copies only the small page that it touches.
"""

import ctypes
import itertools
from contextlib import suppress
from pathlib import Path

PHASES_FIRST = 10  # the move costs about what it saves in this many phases, so a short run skips it
_COLLAPSE = 25  # MADV_COLLAPSE. Linux before 6.1 refuses it, and the pages then stay as they are
_madvise = ctypes.CDLL(None).madvise
_phases = itertools.count()


def count_a_phase() -> None:
    """Call this before each phase is forked. It moves the memory once that is worth it."""
    if next(_phases) == PHASES_FIRST:
        with suppress(OSError):  # it only saves time
            collapse()


def collapse() -> None:
    """Ask Linux to move this process's heap, and its other private memory, to huge pages."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, _, *name = line.split()
        if permissions == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _COLLAPSE)
