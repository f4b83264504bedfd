"""Finds the files of `{dir}` that have changed, at a cost that does not grow with the others.

While the folder is small, every look lists it whole. That also shows whether inotify reports all
that happens there: it misses other hosts' writes, and writes to mapped memory. If it has missed
nothing, later looks follow its reports, and list the whole folder only now and then.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sameloss.suite.check.runner import inotify
from sameloss.suite.check.runner.file_kinds import LOG

FILES_PER_LOOK = 32  # how many files a look may list, on average
_MASK = inotify.MODIFIED | inotify.CLOSED | inotify.MOVED_IN | inotify.CREATED


class Stamp(NamedTuple):
    inode: int
    size: int
    changed: int


class Changes:
    def __init__(self, root: Path) -> None:
        self.stamps: dict[str, Stamp] = {}  # by path from the root
        self._tree, self._credit = inotify.Tree(root), 0
        self._watch: inotify.Watch | None = None
        self._has_looked = self._has_reported = False
        with suppress(OSError):  # the user has no watches left, so every look lists the folder
            self._watch = inotify.Watch(_MASK)

    def look(self) -> dict[str, Stamp]:
        """Return the files that are new or changed since the last look."""
        reported = self._reported()
        self._credit += FILES_PER_LOOK
        if self._watch and self._has_reported and self._credit < len(self.stamps):
            changed = self._changed(
                {n: s for path in reported for n, s in self._list(path).items()}
            )
            self.stamps |= changed
            return changed
        stamps, self._credit = self._list(self._tree.root), 0
        changed, self.stamps = self._changed(stamps), stamps
        if changed and self._has_looked:
            paths = (self._tree.root / name for name in changed)
            self._has_reported = all({path, *path.parents} & reported for path in paths)
            if not self._has_reported:
                self.close()
        self._has_looked = True
        return changed

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None

    def _reported(self) -> set[Path]:
        events = self._watch.read() if self._watch else ()
        return {self._tree.root if what == inotify.OVERFLOW else path for what, path in events}

    def _changed(self, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
        return {name: stamp for name, stamp in stamps.items() if stamp != self.stamps.get(name)}

    def _list(self, top: Path) -> dict[str, Stamp]:
        paths = [top]
        for folder, names in self._tree.walk(top):
            paths += [folder / name for name in names]
            try:
                if self._watch:
                    self._watch.add(folder)
            except OSError:
                self.close()
        stamps = {}
        for path in paths:
            name = str(path.relative_to(self._tree.root))
            with suppress(OSError):
                if not LOG.search(name) and stat.S_ISREG((status := os.stat(path)).st_mode):
                    stamps[name] = Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
        return stamps
