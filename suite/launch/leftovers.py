"""Removes the temporary files that data loaders leave behind when they are killed.

A file counts only if a process of ours shows that it made it, since other programs keep files of
the same kinds in the same folders. A separate temporary folder for the command would be simpler,
but would hide what the user has put in TMPDIR, and make the paths of sockets longer.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sameloss.suite.launch.shortage import SHARED_MEMORY

# Python's multiprocessing and Torch's manager of shared memory each make a folder to listen in.
_LISTENER = re.compile(r"/.*/(pymp-\w+/(listener|sock)-\w+|torch-shm-dir-\w+/manager\.sock)")
_NAMED_FOR_ITS_MAKER = re.compile(r"(?:torch_|paddle_|sem\.loky-)(\d+)[_-]")
_SEMAPHORE = "sem.mp-"


class Leftovers:
    """Clears up after processes. Create it before they start, `note` them, and `remove` at last."""

    def __init__(self) -> None:
        self._existing = set(_listing(SHARED_MEMORY))
        self._pids: set[int] = set()
        self._sockets: set[Path] = set()
        self._semaphores: set[str] = set()

    def note(self, pids: Collection[int]) -> None:
        self._pids.update(pids)
        self._sockets.update(_listeners(pids))
        new = {name for name in self._new() if name.startswith(_SEMAPHORE)} - self._semaphores
        # A semaphore is mapped under a temporary name, so only its inode identifies it.
        mapped = _mapped_inodes(pids) if new else set()
        for name in new:
            with suppress(OSError):
                if (SHARED_MEMORY / name).stat().st_ino in mapped:
                    self._semaphores.add(name)

    def remove(self) -> None:
        for path in self._sockets:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                path.parent.rmdir()
        for name in self._new():
            maker = _NAMED_FOR_ITS_MAKER.match(name)
            # If a process has that id now, it is another program's.
            ours = maker and int(maker[1]) in self._pids and not os.path.exists(f"/proc/{maker[1]}")
            if ours or name in self._semaphores:
                with suppress(OSError):
                    (SHARED_MEMORY / name).unlink()

    def _new(self) -> set[str]:
        return set(_listing(SHARED_MEMORY)) - self._existing


def _listeners(pids: Collection[int]) -> list[Path]:
    held = set()
    for pid in pids:
        for descriptor in _listing(f"/proc/{pid}/fd"):
            with suppress(OSError):
                held.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    # The inode and the path end a row. A socket that only connects has no path.
    rows = (line.split(maxsplit=7)[6:] for line in _lines("/proc/net/unix"))
    bound = (row[1] for row in rows if len(row) == 2 and f"socket:[{row[0]}]" in held)
    return [Path(path) for path in bound if _LISTENER.fullmatch(path)]


def _mapped_inodes(pids: Collection[int]) -> set[int]:
    lines = (line for pid in pids for line in _lines(f"/proc/{pid}/maps"))
    return {int(line.split()[4]) for line in lines if f" {SHARED_MEMORY}/sem." in line}


def _listing(folder: Path | str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _lines(path: str) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(Path(path).read_bytes()).split("\n")
    return []
