"""Keeping two writers out of one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locking(folder: Path) -> Iterator[bool]:
    """Whether the folder is ours for this block. The lock ends with its process, too."""
    descriptor, ours = os.open(folder, os.O_RDONLY), True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        ours = False
    except OSError:
        pass  # some network file systems cannot lock a folder
    try:
        yield ours
    finally:
        os.close(descriptor)
