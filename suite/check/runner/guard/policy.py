"""Decides whether an operation would harm a file of the user's."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sameloss.suite.check.runner.file_kinds import FileKind, kind_of_file
from sameloss.suite.check.runner.guard.operations import Delete, File, Link, Open, Operation, Rename

# Libraries write these before the tensors, and a checkpoint does not load without them.
SIDE_FILE = re.compile(r".*(config|index|state|manifest|meta|metadata|params|args)\.(json|ya?ml)")
POINTER = re.compile(r"(latest|last)(_[a-z_]+)?(\.txt)?")


class Harm(NamedTuple):
    action: str
    file: Path


class Rules:
    """Protects the user's files: those outside `free` folders that the command has not `made`.

    No clock decides that: a training that runs beside the check may save at any time.
    """

    def __init__(self, free: Iterable[Path], made: Iterable[Path] = ()) -> None:
        self._free = [Path(os.path.realpath(folder)) for folder in free]
        self.made = set(made)
        self._borrowed: dict[int, File] = {}  # by inode: those that the command has linked to
        self._searched: set[Path] = set()  # folders that are being removed, with nothing of value

    def harm(self, operation: Operation, is_cached: Callable[[Path], bool]) -> Harm | None:
        """Return the first harm. If there is none, take the operation as done."""
        harm = next((each for each in self._harms(operation) if not is_cached(each.file)), None)
        if not harm:
            self._note(operation)
        return harm

    def _harms(self, operation: Operation) -> Iterator[Harm]:
        match operation:
            case Open(file, cuts):
                file = self._original(file)
                # Databases and datasets are opened for writing too, and mostly only read.
                if self._is_valued(file) if cuts else self._has_tensors(file):
                    yield Harm("overwrite" if cuts else "write to", file.name)
            case Delete(file, in_tree):
                yield from self._losses("delete", file)
                # The side files of a checkpoint may go before its tensors.
                if in_tree and file.parent.name not in self._searched and self._is_the_users(file):
                    self._searched.add(file.parent.name)
                    yield from self._losses("delete", file.parent)
            case Rename(source, target, swaps):
                yield from self._losses("move", source)
                if swaps or not _is_folder(target):
                    yield from self._losses("replace", target)

    def _note(self, operation: Operation) -> None:
        match operation:
            case Open(file) if not os.path.lexists(file.handle):
                self._add(file)
            case Link(source, target) if not os.path.lexists(target.handle):
                self._add(target)
                if source and self._is_the_users(source):
                    self._borrowed[source.handle.lstat().st_ino] = File(source.name, source.name)
            case Rename(source, target):
                for file in _files(source):
                    if not self._is_the_users(file):
                        self._add(target.child(os.path.relpath(file.name, source.name)))

    def _add(self, file: File) -> None:
        if not self._is_free(file):
            self.made.add(file.name)

    def _losses(self, action: str, top: File) -> Iterator[Harm]:
        return (Harm(action, file.name) for file in _files(top) if self._is_valued(file))

    def _is_valued(self, file: File) -> bool:
        """Whether it is the user's, and part of a checkpoint or may be."""
        if not self._is_the_users(file):
            return False
        if os.path.isdir(file.handle):  # a link, such as `latest`
            return any(map(self._has_tensors, _children(file)))
        if SIDE_FILE.fullmatch(file.name.name):
            return any(map(self._has_tensors, _children(file.parent)))
        if POINTER.fullmatch(file.name.name):
            near = (each for child in _children(file.parent) for each in (child, *_children(child)))
            return any(map(self._has_tensors, near))
        return kind_of_file(file.handle) is not FileKind.OTHER

    def _has_tensors(self, file: File) -> bool:
        return self._is_the_users(file) and kind_of_file(file.handle) is FileKind.TENSORS

    def _is_the_users(self, file: File) -> bool:
        is_ours = file.name in self.made or self._is_free(file)
        return not is_ours and os.path.lexists(file.handle)

    def _is_free(self, file: File) -> bool:
        return any(map(file.name.is_relative_to, self._free))

    def _original(self, file: File) -> File:
        """A write through a hard link changes the file that it was made from."""
        if self._borrowed and os.path.exists(file.handle):
            return self._borrowed.get(file.handle.stat().st_ino, file)
        return file


def _is_folder(file: File) -> bool:
    return os.path.isdir(file.handle) and (
        not os.path.islink(file.handle) or file.handle.parts[-2] == "fd"  # an open folder, in /proc
    )


def _children(folder: File) -> list[File]:
    try:
        return [folder.child(name) for name in sorted(os.listdir(folder.handle))]
    except OSError:
        return []


def _files(top: File) -> Iterator[File]:
    """The file itself, or all below the folder."""
    if _is_folder(top):
        yield from (file for child in _children(top) for file in _files(child))
    else:
        yield top
