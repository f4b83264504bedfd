"""Making a process that has imported a framework cheap to fork."""

import ctypes
import gc
from pathlib import Path

_COLLAPSE = 25  # MADV_COLLAPSE, since Linux 6.1
_madvise = ctypes.CDLL(None).madvise


def settle() -> None:
    # The collector would copy every page of the framework into each rank.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    _use_huge_pages()


def _use_huge_pages() -> None:
    """A fork copies an entry for each page, and an exit drops it. A kernel may refuse this."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, _, _, _, *name = line.split()
        if mode == b"rw-p" and name in ([], [b"[heap]"]):
            start, stop = (int(edge, 16) for edge in span.split(b"-"))
            _madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _COLLAPSE)
