"""Copies `{dir}` while the trainer stands still. The copy has what a kill would have left."""

import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sameloss.suite.check.runner.inotify import MOST_LINKED_FILES


class Copy:
    """Copies folders for a trainer whose `{dir}` is `home`.

    A link may lead out of `{dir}`, to storage where the trainer has saved since `began`. Later
    steps would change that, so the new link leads to a copy of it in `storage`.
    """

    def __init__(self, home: Path, storage: Path, began: float) -> None:
        self._homes = {home, Path(os.path.realpath(home))}
        self._storage, self._began = storage, began
        self._copies: dict[Path, Path] = {}  # of what links lead to
        self.made: list[Path] = []

    def folder(self, source: Path, target: Path) -> None:
        self._homes.add(Path(os.path.realpath(source)))
        self._contents(source, target, is_linked=False)

    def _contents(self, source: Path, target: Path, is_linked: bool) -> None:
        target.mkdir(parents=True, exist_ok=True)
        # In the order in which they came, since a trainer may take the newest by its ctime.
        for path in sorted(source.iterdir(), key=_changed):
            with suppress(FileNotFoundError):  # a thread of the trainer has removed it
                self._entry(path, target / path.name, is_linked)

    def _entry(self, source: Path, target: Path, is_linked: bool) -> None:
        if source.is_symlink():
            target.symlink_to(self._destination(source))
        elif source.is_dir():
            self._contents(source, target, is_linked)
            shutil.copystat(source, target)
        elif is_linked and _changed(source) < self._began:  # it is the user's, and may be huge
            target.symlink_to(source)
        elif source.is_file():
            shutil.copy2(source, target)
        self.made.append(target)

    def _destination(self, link: Path) -> Path:
        text, real = link.readlink(), Path(os.path.realpath(link))
        first = Path(os.path.normpath(link.parent / text))
        if any(each.is_relative_to(home) for each in (first, real) for home in self._homes):
            return text
        if real not in self._copies and self._is_storage(real):
            self._copies[real] = copy = self._storage / str(len(self._copies)) / real.name
            copy.parent.mkdir(parents=True)
            self._entry(real, copy, is_linked=True)
        return self._copies.get(real, first)

    def _is_storage(self, top: Path) -> bool:
        own = (*self._homes, Path(os.path.realpath(self._storage)))
        if any(each.is_relative_to(top) for each in own):  # the copy would hold itself
            return False
        below = (Path(parent, n) for parent, *names in os.walk(top) for n in (*names[0], *names[1]))
        paths = [top, *islice(below, MOST_LINKED_FILES + 1)]
        return len(paths) <= MOST_LINKED_FILES + 1 and max(map(_changed, paths)) >= self._began


def _changed(path: Path) -> float:
    try:
        return path.lstat().st_ctime
    except FileNotFoundError:
        return 0.0
