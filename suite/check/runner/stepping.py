"""Takes a trainer through a save one change at a time, however quick the save is.

inotify is told to send SIGSTOP in place of SIGIO. The kernel sends it from within the call that
changed the folder, so the writer stands still before it runs another instruction.
"""

import fcntl
import os
import select
import signal
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from sameloss.suite.check.recording import FileEvent
from sameloss.suite.check.runner import inotify
from sameloss.suite.check.runner.file_kinds import LOG

CREATED, EMPTIED, WRITTEN, CLOSED = "created", "emptied", "written to", "closed"
RENAMED, DELETED = "renamed into place", "deleted"
MASKS = {
    inotify.MODIFIED: WRITTEN,
    inotify.CLOSED: CLOSED,
    inotify.MOVED_IN: RENAMED,
    inotify.CREATED: CREATED,
    inotify.DELETED: DELETED,
}
# The signal follows the event, so it can arrive after the order to go on.
STRANDED_SECONDS = 0.05


def points(events: Sequence[FileEvent]) -> list[FileEvent]:
    """Choose where to kill: wherever the folder could first be neither the old nor the new one."""

    def of(*sorts: str) -> list[FileEvent]:
        return [event for event in events[:-1] if event.what in sorts]

    def some(*sorts: str) -> list[FileEvent]:
        """The first, the last, and one in between."""
        found = of(*sorts)
        return [found[index] for index in (0, len(found) // 2, -1)] if found else []

    chosen = {*events[:1], *some(WRITTEN)[1:2], *of(CLOSED)[:1], *of(CREATED)[-1:], *events[-2:-1]}
    chosen |= {*some(EMPTIED), *some(RENAMED), *some(DELETED)}
    return sorted(chosen, key=events.index)


class Stepper:
    """Halts the command at each file change. A watch signals one process group, so each has one."""

    def __init__(self, root: Path, groups: Collection[int], logs: Collection[str]) -> None:
        self._tree, self._groups, self._logs = inotify.Tree(root), groups, logs
        self._watches: list[inotify.Watch] = []
        self._counts: Counter[str] = Counter()
        self._released = time.monotonic()
        for group in groups:
            self._watches.append(watch := inotify.Watch(sum(MASKS)))
            fcntl.fcntl(watch, fcntl.F_SETSIG, signal.SIGSTOP)
            with suppress(ProcessLookupError):
                fcntl.fcntl(watch, fcntl.F_SETOWN, -group)
            fcntl.fcntl(watch, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        self._watch(root)

    def wait(self, seconds: float, target: FileEvent | None) -> list[FileEvent]:
        """Return what has happened. The trainer goes on, unless the last is like `target`."""
        ready, events = select.select(self._watches, [], [], seconds)[0], list[FileEvent]()
        for watch in ready:
            changes = list(watch.read())
            events += self._events(changes) if watch is self._watches[0] else ()
        for index, event in enumerate(events):
            if target and event[:2] == target[:2]:
                return events[: index + 1]
        # The others' copies of an event come first or later, and must not end the stop.
        if self._watches[0] in ready or time.monotonic() > self._released + STRANDED_SECONDS:
            self._release()
        return events

    def close(self, release: bool) -> None:
        while self._watches:
            self._watches.pop().close()
        if release:
            self._release()

    def _release(self) -> None:
        self._released = time.monotonic()
        for group in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGCONT)

    def _watch(self, top: Path) -> None:
        for folder, _ in self._tree.walk(top):
            for watch in reversed(self._watches):
                watch.add(folder)

    def _events(self, changes: list[tuple[int, Path]]) -> Iterator[FileEvent]:
        for mask, path in changes:
            if not (what := MASKS.get(mask)):
                continue
            if what in (CREATED, RENAMED) and path.is_dir():
                self._watch(path)
            with suppress(OSError):
                what = EMPTIED if what == WRITTEN and not path.stat().st_size else what
            name = os.path.relpath(path, self._tree.root)
            if name not in self._logs and not LOG.search(name):
                self._counts[what] += 1
                yield FileEvent(what, self._counts[what], name)
