"""Keeping two writers out of one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locking(folder: Path, shared: bool = False, wait: bool = False) -> Iterator[bool]:
    """Lock the folder for this block, and yield False if someone else holds the lock.

    The lock also ends when its process dies. A `shared` lock blocks only exclusive ones.
    """
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    descriptor, ours = os.open(folder, os.O_RDONLY), True
    try:
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
    except BlockingIOError:
        ours = False
    except OSError:
        pass  # some network file systems cannot lock a folder
    try:
        yield ours
    finally:
        os.close(descriptor)
