"""Linux's reports of changes in folders, and the folders that belong to a `{dir}`."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

MODIFIED, CLOSED, MOVED_IN, CREATED, DELETED = 0x2, 0x8, 0x80, 0x100, 0x200
OVERFLOW = 0x4000
MOST_LINKED_FILES = 1000  # a link to a folder with more leads to a dataset, and not to checkpoints
_HEADER = struct.Struct("iIII")
_libc = ctypes.CDLL(None, use_errno=True)


class Tree:
    """The folders below a root, with those that links in it lead to, such as scratch storage."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._is_followed: dict[Path, bool] = {}  # by the target of a link

    def walk(self, top: Path) -> Iterator[tuple[Path, list[str]]]:
        """Yield each folder from `top` down, with the names of its files."""
        seen = {Path(os.path.realpath(self.root))}
        if top != self.root and not self._enters(top, seen):
            return
        for parent, folders, files in os.walk(top, followlinks=True):
            yield Path(parent), files
            folders[:] = [
                name for name in sorted(folders) if self._enters(Path(parent, name), seen)
            ]

    def _enters(self, folder: Path, seen: set[Path]) -> bool:
        if not folder.is_symlink():
            return True
        target = Path(os.path.realpath(folder))
        if any(target.is_relative_to(each) or each.is_relative_to(target) for each in seen):
            return False
        if target not in self._is_followed:
            names = (name for _, folders, files in os.walk(target) for name in (*folders, *files))
            self._is_followed[target] = not any(islice(names, MOST_LINKED_FILES, None))
        if self._is_followed[target]:
            seen.add(target)
        return self._is_followed[target]


class Watch:
    """One queue of the changes that processes of this machine make in some folders."""

    def __init__(self, mask: int) -> None:
        self._mask, self._folders = mask, dict[int, Path]()
        self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def fileno(self) -> int:
        return self._descriptor

    def add(self, folder: Path) -> None:
        with suppress(FileNotFoundError):
            added = _libc.inotify_add_watch(self._descriptor, os.fsencode(folder), self._mask)
            self._folders[_checked(added)] = folder

    def read(self) -> Iterator[tuple[int, Path]]:
        """Yield what has happened since the last call, and to which path."""
        try:
            content = os.read(self._descriptor, 1 << 22)
        except BlockingIOError:
            return
        at = 0
        while at < len(content):
            watched, mask, _, length = _HEADER.unpack_from(content, at)
            at += _HEADER.size + length
            if mask & OVERFLOW:
                yield OVERFLOW, Path()
            elif mask & self._mask and watched in self._folders:
                name = os.fsdecode(content[at - length : at].rstrip(b"\0"))
                yield mask & self._mask, self._folders[watched] / name

    def close(self) -> None:
        os.close(self._descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "inotify")
    return result
