"""Takes a trainer through a save one change at a time, however quick the save is.

inotify is told to send SIGSTOP in place of SIGIO. The kernel sends it from within the call that
changed the folder, so the writer stands still before it runs another instruction.
"""

import ctypes
import fcntl
import os
import select
import signal
import struct
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sameloss.suite.check.saves import LOG

CREATED, EMPTIED, WRITTEN, CLOSED = "created", "emptied", "written to", "closed"
RENAMED, DELETED = "renamed into place", "deleted"
MASKS = {0x2: WRITTEN, 0x8: CLOSED, 0x80: RENAMED, 0x100: CREATED, 0x200: DELETED}
HEADER = struct.Struct("iIII")
# The signal follows the event, so it can arrive after the order to go on.
STRANDED_SECONDS = 0.05
_libc = ctypes.CDLL(None, use_errno=True)


class Event(NamedTuple):
    what: str
    number: int  # among those of its sort, from 1
    path: str

    def __str__(self) -> str:
        return f"just after {self.path} was {self.what}"


def points(events: Sequence[Event]) -> list[Event]:
    """Choose where to kill: wherever the folder could first be neither the old nor the new one."""

    def of(*sorts: str) -> list[Event]:
        return [event for event in events[:-1] if event.what in sorts]

    def some(*sorts: str) -> list[Event]:
        """The first, the last, and one in between."""
        found = of(*sorts)
        return [found[index] for index in (0, len(found) // 2, -1)] if found else []

    chosen = {*events[:1], *some(WRITTEN)[1:2], *of(CLOSED)[:1], *of(CREATED)[-1:], *events[-2:-1]}
    chosen |= {*some(EMPTIED), *some(RENAMED), *some(DELETED)}
    return sorted(chosen, key=events.index)


class Stepper:
    """A watch signals only one process group, so each of the command's groups has its own."""

    def __init__(self, root: Path, groups: Collection[int], logs: Collection[str]) -> None:
        self._root, self._groups, self._logs = root, groups, logs
        self._watches: list[int] = []
        self._folders: dict[int, Path] = {}
        self._counts: Counter[str] = Counter()
        self._released = time.monotonic()
        for group in groups:
            self._watches.append(
                watch := _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
            )
            fcntl.fcntl(watch, fcntl.F_SETSIG, signal.SIGSTOP)
            with suppress(ProcessLookupError):
                fcntl.fcntl(watch, fcntl.F_SETOWN, -group)
            fcntl.fcntl(watch, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        self._watch(root)

    def wait(self, seconds: float, target: Event | None) -> list[Event]:
        """Return what has happened. The trainer goes on, unless the last is like `target`."""
        ready, events = select.select(self._watches, [], [], seconds)[0], list[Event]()
        for watch in ready:
            content = os.read(watch, 1 << 16)
            events += self._parse(content) if watch == self._watches[0] else ()
        for index, event in enumerate(events):
            if target and event[:2] == target[:2]:
                return events[: index + 1]
        # The others' copies of an event come first or later, and must not end the stop.
        if self._watches[0] in ready or time.monotonic() > self._released + STRANDED_SECONDS:
            self._release()
        return events

    def close(self, release: bool) -> None:
        while self._watches:
            os.close(self._watches.pop())
        if release:
            self._release()

    def _release(self) -> None:
        self._released = time.monotonic()
        for group in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGCONT)

    def _watch(self, top: Path) -> None:
        for folder, _, _ in os.walk(top):
            for watch in reversed(self._watches):
                with suppress(FileNotFoundError):
                    added = _libc.inotify_add_watch(watch, os.fsencode(folder), sum(MASKS))
                    if watch == self._watches[0]:
                        self._folders[_checked(added)] = Path(folder)

    def _parse(self, content: bytes) -> Iterator[Event]:
        while content:
            watched, mask, _, length = HEADER.unpack_from(content)
            name = os.fsdecode(content[HEADER.size :][:length].rstrip(b"\0"))
            content = content[HEADER.size + length :]
            if not (what := MASKS.get(mask & sum(MASKS))) or watched not in self._folders:
                continue
            path = self._folders[watched] / name
            if what in (CREATED, RENAMED) and path.is_dir():
                self._watch(path)
            with suppress(OSError):
                what = EMPTIED if what == WRITTEN and not path.stat().st_size else what
            name = os.path.relpath(path, self._root)
            if name not in self._logs and not LOG.search(name):
                self._counts[what] += 1
                yield Event(what, self._counts[what], name)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "inotify")
    return result
