"""Notices what a trainer writes to `{dir}` between two steps."""

import bisect
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sameloss.common.checkpoint import formats
from sameloss.suite.check.recording import Save, checkpoints, sort_of
from sameloss.suite.check.runner.changes import Changes, Stamp
from sameloss.suite.check.runner.file_kinds import FileKind, kind_of_file
from sameloss.suite.check.runner.saved_files import read_files

# A background save goes on while the steps wait. It is over once `{dir}` is quiet for a moment,
# or for longer if the trainer has started a thread.
QUIET_SECONDS, THREAD_SECONDS, LONGEST_WAIT = 0.01, 1.0, 60
TAIL = 64


class Saves:
    """Records saves, and reads the first `most` files of each sort at or past each of `stops`."""

    def __init__(self, root: Path, stops: Sequence[int] = (), most: float = math.inf) -> None:
        self._root, self.stops, self._most = root, stops, most
        # Whether a trainer's checkpoints must hold tensors. If it shows none, they may be text.
        self.needs_tensors = True
        self._changes = Changes(root)
        self._changes.look()
        self._tails: dict[str, tuple[Stamp, bytes]] = {}
        self._with_tensors: set[str] = set()
        self.logs: set[str] = set()  # the files that only grow
        self.first_files: set[str] = set()  # those of tensors that came before the first step
        self.forget()

    def forget(self) -> None:
        """Start anew, since the steps are numbered anew."""
        self._found: list[Save] = []
        self._counts: Counter[tuple[int, str]] = Counter()
        self.checkpoints: list[int] = []  # the steps of those that hold tensors and are large
        self._largest = 0

    @property
    def found(self) -> tuple[Save, ...]:
        kept = (
            replace(s, paths=tuple(p for p in s.paths if p not in self.logs)) for s in self._found
        )
        return tuple(save for save in kept if save.paths)

    @property
    def kept(self) -> frozenset[str]:
        """The files of tensors that this run has written, or found, and that are still there."""
        names = self._with_tensors | (self._changes.stamps.keys() - self._tails.keys())
        return frozenset(name for name in names if (self._root / name).exists())

    def look(
        self, step: int | None, threads: bool = False, is_last: bool = False, waits: bool = False
    ) -> None:
        """Record what has changed since the last look as saved after `step`, if there is one.

        A save that is to be read, or to be followed by a stop, is first left to end. With `waits`,
        any save may be."""
        changed = self._changes.look()
        if is_last or self._wanted(step, changed) or (waits and changed.keys() - self.logs):
            self._wait_for_quiet(changed, threads, is_last)
        paths = []
        for path, stamp in sorted(changed.items()):
            with suppress(OSError):  # it was a draft, and has been renamed
                self._note_if_log(path, stamp)
                paths += [] if path in self.logs else [path]
        heavy = [path for path in paths if kind_of_file(self._root / path) is not FileKind.OTHER]
        self._with_tensors.update(heavy)
        if step is None:
            self.first_files.update(heavy)
        elif paths:
            wanted = self._wanted(step, paths)
            self._counts.update(set(wanted.values()))
            files = read_files(self._root, wanted, heavy)
            size = sum(changed[path].size for path in paths)
            self._found.append(Save(step, tuple(paths), files, size, tuple(heavy)))
            if heavy or not self.needs_tensors:  # or a note of progress passes for a checkpoint
                self._note_checkpoint(self._found[-1])

    def close(self) -> None:
        self._changes.close()

    def has_saved(self, first: int, last: int) -> bool:
        """Whether it saved after one of these steps."""
        index = bisect.bisect_left(self._found, first, key=lambda save: save.step)
        return index < len(self._found) and self._found[index].step <= last

    def _note_checkpoint(self, save: Save) -> None:
        # Only a much larger save can show that earlier ones were no checkpoints.
        if save.size > 2 * self._largest or not self.checkpoints:
            self.checkpoints, self._largest = checkpoints(self.found), save.size
        elif 2 * save.size >= self._largest:
            self.checkpoints.append(save.step)

    def _wait_for_quiet(self, changed: dict[str, Stamp], threads: bool, is_last: bool) -> None:
        """Add to `changed` until nothing more comes. A rewritten note of progress is no save."""

        def may_be_a_save(path: str, is_new: bool) -> bool:
            is_empty = not self._changes.stamps[path].size
            return is_new or is_empty or kind_of_file(self._root / path) is not FileKind.OTHER

        is_saving = is_last or any(may_be_a_save(p, p not in self._tails) for p in changed)
        deadline = time.monotonic() + LONGEST_WAIT
        while time.monotonic() < deadline:
            time.sleep(THREAD_SECONDS if threads and is_saving else QUIET_SECONDS)
            if not (more := self._changes.look()):
                return
            is_saving = any(
                may_be_a_save(p, p not in changed and p not in self._tails) for p in more
            )
            changed |= more

    def _wanted(self, step: int | None, paths: Iterable[str]) -> dict[str, tuple[int, str]]:
        passed = 0 if step is None else bisect.bisect(self.stops, step)
        sorts = {path: (passed, sort_of(path)) for path in paths if path not in self.logs}
        return {p: sort for p, sort in sorts.items() if passed and self._counts[sort] < self._most}

    def _note_if_log(self, path: str, stamp: Stamp) -> None:
        old, tail = self._tails.get(path, (None, b""))
        with (self._root / path).open("rb") as file:
            if old and old.inode == stamp.inode and 0 < old.size < stamp.size:
                file.seek(max(0, old.size - TAIL))
                grew = file.read(min(old.size, TAIL)) == tail
                if grew and b"\n" in tail and not formats.recognise(self._root / path):
                    self.logs.add(path)
            file.seek(max(0, stamp.size - TAIL))
            self._tails[path] = stamp, file.read(TAIL)
