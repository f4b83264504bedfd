"""Notices what a trainer writes to `{dir}` between two steps, and reads it with our own readers."""

import bisect
import hashlib
import math
import os
import re
import time
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.checkpoint.inspection import kinds, numbers
from sameloss.common.checkpoint.inspection.folders import read_json
from sameloss.common.errors import CheckpointError
from sameloss.suite.check.compare.tolerance import ROUNDING
from sameloss.suite.check.probe.hashing import digest, fingerprint, spread
from sameloss.suite.check.probe.observation import SAMPLED_VALUES
from sameloss.suite.check.recording import WHOLE_FILE, Save, Saved, sort_of
from sameloss.suite.check.runner.changes import Changes, Stamp
from sameloss.suite.check.runner.file_kinds import FileKind, is_shard, kind_of_file

# A background save goes on while the steps wait. It is over once `{dir}` is quiet for a moment,
# or for longer if the trainer has started a thread.
QUIET_SECONDS, THREAD_SECONDS, LONGEST_WAIT = 0.01, 1.0, 60
# What a checkpoint tells of the run, and no training reads: logs, clocks and private counts.
RECORD = re.compile(
    r"\b_|log_history|total_flos|(?<![a-z])((run|wall|up)?time|timestamp|elapsed|seconds?|duration"
    r"|date|speed|throughput)(?![a-z])"
)
KINDS = {
    "generators": "rng",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
    "scaler": "scaler",
}
# The states of Torch's generator and of a Mersenne Twister, which a trainer may give any name.
GENERATORS = {("uint8", 5056), ("uint32", 624), ("int64", 624), ("int64", 625)}
TAIL = 64


class Saves:
    """It reads the first `most` files of each sort that are saved at or past each of `stops`."""

    def __init__(self, root: Path, stops: Sequence[int] = (), most: float = math.inf) -> None:
        self._root, self._stops, self._most = root, stops, most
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
        self._large: list[Save] = []
        self._smallest = self._largest = 0
        self.checkpoints: list[int] = []  # the steps of the saves of at least half the largest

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

    def look(self, step: int | None, threads: bool = False, is_last: bool = False) -> None:
        """Record what has changed since the last look as saved after `step`, if there is one.

        A save that is to be read, or to be followed by a kill, is first left to end."""
        changed, deadline = self._changes.look(), time.monotonic() + LONGEST_WAIT
        while (is_last or self._wanted(step, changed)) and time.monotonic() < deadline:
            time.sleep(THREAD_SECONDS if threads else QUIET_SECONDS)
            if not (more := self._changes.look()):
                break
            changed |= more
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
            files, size = self._read(wanted, heavy), sum(changed[path].size for path in paths)
            self._add(Save(step, tuple(paths), files, size, tuple(heavy)))

    def close(self) -> None:
        self._changes.close()

    def _add(self, save: Save) -> None:
        self._found.append(save)
        if not save.with_tensors or 2 * save.size < self._largest:
            return
        self._large.append(save)
        self.checkpoints.append(save.step)
        self._smallest, self._largest = (
            min(self._smallest, save.size),
            max(self._largest, save.size),
        )
        if 2 * self._smallest < self._largest:
            self._large = [each for each in self._large if 2 * each.size >= self._largest]
            self._smallest = min(each.size for each in self._large)
            self.checkpoints = [each.step for each in self._large]

    def _wanted(self, step: int | None, paths: Iterable[str]) -> dict[str, tuple[int, str]]:
        passed = 0 if step is None else bisect.bisect(self._stops, step)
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

    def _read(self, paths: Iterable[str], heavy: Sequence[str]) -> dict[str, dict[str, Saved]]:
        """A file of tensors that no reader takes apart is compared by its bytes."""
        units: dict[Path, list[str]] = {}
        for path in paths:
            file = self._root / path
            units.setdefault(file.parent if is_shard(file) else file, []).append(path)
        files = {}
        for unit, parts in units.items():
            entries = {}
            with suppress(CheckpointError, OSError, ValueError, EOFError, zipfile.BadZipFile):
                entries = _entries(unit)
            if entries:
                files[os.path.relpath(unit, self._root)] = entries
            for path in () if entries else sorted(set(parts).intersection(heavy)):
                with suppress(OSError):
                    files[path] = {WHOLE_FILE: _of_bytes(self._root / path)}
        return files


def _of_bytes(path: Path) -> Saved:
    state = hashlib.blake2b(digest_size=8)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return Saved("file", state.hexdigest())


def _entries(path: Path) -> dict[str, Saved]:
    if path.suffix.lower() in (".npy", ".npz"):
        return _of_numpy(path)
    contents = Contents()
    if (kind := formats.recognise(path)) and kind != "index":  # an index's parts are read singly
        contents.add(formats.read(path, kind), f"{path.stem}/")
    elif path.suffix.lower() == ".json":
        contents.add(read_json(path), f"{path.stem}/")
    found = {}
    for name in (*contents.tensors, *contents.values):
        kind, short = KINDS.get(kinds.kind_of(name, contents) or ""), name[len(path.stem) + 1 :]
        if tensor := contents.tensors.get(name):
            is_generator = (tensor.dtype, tensor.size) in GENERATORS
            found[short or name] = _of_tensor("rng" if is_generator else kind or "extra", tensor)
        elif kind != "rng" and not kinds.GENERATOR.search(name):
            found[short or name] = _of_value(name, contents.values[name])
    return found


def _of_value(name: str, value: object) -> Saved:
    mark = digest(repr(value).encode())
    # A zero or None in a run that was not resumed may only say that nothing was loaded.
    if RECORD.search(name) or value in (None, False, ""):
        return Saved("record", mark)
    if type(value) is int:
        return Saved("counter" if value < 10**9 else "record", mark)  # or else a time
    return Saved("value", mark, (value,) if type(value) is float else ())


def _of_tensor(kind: str, tensor: StoredTensor) -> Saved:
    sample: list[float] = []
    epsilon = ROUNDING.get(tensor.dtype, (0.0,))[0]
    marks = [tensor.dtype, str(tensor.shape)]
    for shard in tensor.shards:
        for index, block in enumerate(shard.array.blocks()):
            flat = np.ascontiguousarray(block).reshape(-1)
            marks.append(fingerprint([flat.view(f"u{min(flat.itemsize, 8)}")]))
            if not index and numbers.is_float(tensor.dtype) and "complex" not in tensor.dtype:
                chosen = np.ascontiguousarray(flat[spread(flat.size, SAMPLED_VALUES)])
                sample += numbers.typed(chosen, tensor.dtype).tolist()
    return Saved(kind, digest(" ".join(marks).encode()), tuple(sample), epsilon)


def _of_numpy(path: Path) -> dict[str, Saved]:
    loaded = np.load(path, allow_pickle=False)
    found = {}
    for name, array in {path.stem: loaded}.items() if path.suffix == ".npy" else loaded.items():
        kind = "rng" if (array.dtype.name, array.size) in GENERATORS else "extra"
        sample = array.flat[spread(array.size, SAMPLED_VALUES)] if array.dtype.kind == "f" else ()
        found[name] = Saved(kind, digest(array.tobytes()), tuple(map(float, sample)))
    return found
