"""Reads from a waiting system call what it is about to do, and to which files."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

from sameloss.suite.check.runner.guard.seccomp import WRITING, Call

_WORKING_FOLDER, _LONGEST_PATH = -100, 4096
_FOLLOW_LINK, _EXCHANGE = 0x400, 2  # flags of `linkat` and `renameat2`
_OWN_ENTRY = re.compile(r"^/proc/(self|thread-self)/|^/dev/(?=fd/)")


class File(NamedTuple):
    """A path of the command, which may have other mounts than the supervisor."""

    name: Path  # absolute, with no link in it
    handle: Path  # leads to the same file from the supervisor

    def child(self, relative: str) -> "File":
        return File(self.name / relative, self.handle / relative)

    @property
    def parent(self) -> "File":
        return File(self.name.parent, self.handle.parent)


class Open(NamedTuple):
    file: File
    cuts: bool


class Delete(NamedTuple):
    file: File
    in_tree: bool  # it names the file by its folder's descriptor, as `rm -r` and `rmtree` do


class Rename(NamedTuple):
    source: File
    target: File
    swaps: bool = False


class Link(NamedTuple):
    source: File | None  # None for a symbolic link
    target: File


Operation = Open | Delete | Rename | Link


def operation_of(call: Call) -> Operation | None:
    """Decode a call: None if it changes no file. Raises OSError if its memory cannot be read."""
    with open(f"/proc/{call.thread}/mem", "rb", buffering=0) as memory:
        return _Decoder(call, memory.fileno()).operation()


class _Decoder:
    def __init__(self, call: Call, memory: int) -> None:
        self._call, self._memory, self._process = call, memory, f"/proc/{call.thread}"

    def operation(self) -> Operation | None:
        name, (a, b, c, d, e, _) = self._call.name, self._call.arguments
        here = _WORKING_FOLDER
        match name:
            case "open":
                return self._open(here, a, b)
            case "openat":
                return self._open(a, b, c)
            case "openat2":
                return self._open(a, b, int.from_bytes(os.pread(self._memory, 8, c), "little"))
            case "creat" | "truncate":
                return self._open(here, a, os.O_TRUNC)
            case "unlink":
                return Delete(self._file(here, a), in_tree=False)
            case "unlinkat":
                return Delete(self._file(a, b), in_tree=ctypes.c_int(a).value != here)
            case "rename":
                return Rename(self._file(here, a), self._file(here, b))
            case "renameat":
                return Rename(self._file(a, b), self._file(c, d))
            case "renameat2":
                return Rename(self._file(a, b), self._file(c, d), swaps=bool(e & _EXCHANGE))
            case "link":
                return Link(self._file(here, a), self._file(here, b))
            case "linkat":
                return Link(self._file(a, b, follow=bool(e & _FOLLOW_LINK)), self._file(c, d))
            case "symlink":
                return Link(None, self._file(here, b))
            case "symlinkat":
                return Link(None, self._file(b, c))
        raise AssertionError(name)

    def _open(self, folder: int, address: int, flags: int) -> Open | None:
        file = self._file(folder, address, follow=True)
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        only_creates = must_be_new or flags & WRITING == os.O_CREAT
        if not flags & WRITING or (only_creates and os.path.lexists(file.handle)):
            return None
        return Open(file, cuts=bool(flags & os.O_TRUNC))

    def _file(self, folder: int, address: int, follow: bool = False) -> File:
        # A read stops at the end of the mapped memory.
        text = os.fsdecode(os.pread(self._memory, _LONGEST_PATH, address).partition(b"\0")[0])
        descriptor = ctypes.c_int(folder).value
        if _OWN_ENTRY.match(text):
            handle = Path(self._process, _OWN_ENTRY.sub("", text))
        elif text.startswith("/"):
            handle = Path(f"{self._process}/root{text}")
        else:
            start = "cwd" if descriptor == _WORKING_FOLDER else f"fd/{descriptor}"
            handle = Path(self._process, start, text)
        if follow and os.path.islink(handle):
            handle = Path(os.path.realpath(handle))
        return File(Path(os.path.realpath(handle.parent), handle.name), handle)
