"""Notices what a trainer writes to `{dir}` between two steps, and reads it with our own readers."""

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
from typing import NamedTuple

import numpy as np

from sameloss.common.checkpoint import formats
from sameloss.common.checkpoint.formats import dcp, flex
from sameloss.common.checkpoint.formats.contents import Contents, Inert, StoredTensor
from sameloss.common.checkpoint.inspection import kinds, numbers
from sameloss.common.checkpoint.inspection.folders import read_json
from sameloss.common.errors import CheckpointError
from sameloss.suite.check.compare.recording import Save, Saved, sort_of
from sameloss.suite.check.compare.tolerance import ROUNDING
from sameloss.suite.check.probe.hashing import digest, fingerprint, spread
from sameloss.suite.check.probe.observation import SAMPLED_VALUES

LOG = re.compile(r"\.(log|out|err|csv|jsonl)$|tfevents|vdlrecords|workerlog|(^|/)wandb/")
# A background save goes on while the steps wait. It is over once `{dir}` is quiet for a moment,
# or for longer if the trainer has started a thread.
QUIET_SECONDS, THREAD_SECONDS, LONGEST_WAIT = 0.01, 1.0, 60
LARGE = 1 << 20  # a file of this size counts as one of tensors, whatever its format
KINDS = {
    "generators": "rng",
    "optimizer": "optimizer",
    "scheduler": "scheduler",
    "scaler": "scaler",
}
# The states of Torch's generator and of a Mersenne Twister, which a trainer may give any name.
GENERATORS = {("uint8", 5056), ("uint32", 624), ("int64", 624), ("int64", 625)}
TAIL = 64


class _Stamp(NamedTuple):
    inode: int
    size: int
    changed: int


class Saves:
    """It reads the first `most` files of each sort that are saved at or past each of `stops`."""

    def __init__(self, root: Path, stops: Sequence[int] = (), most: float = math.inf) -> None:
        self._root, self._stops, self._most, self._found = root, stops, most, list[Save]()
        self._counts: Counter[tuple[int, str]] = Counter()
        self._stamps: dict[str, _Stamp] = {}
        self._tails: dict[str, bytes] = {}
        self.logs: set[str] = set()  # the files that only grow

    @property
    def found(self) -> tuple[Save, ...]:
        kept = (
            replace(s, paths=tuple(p for p in s.paths if p not in self.logs)) for s in self._found
        )
        return tuple(save for save in kept if save.paths)

    def look(self, step: int | None, threads: bool = False, is_last: bool = False) -> None:
        """Record what has changed since the last look as saved after `step`, if there is one.

        A save that is to be read, or to be followed by a kill, is first left to end."""
        stamps, deadline = self._scan(), time.monotonic() + LONGEST_WAIT
        changed = [path for path in stamps if stamps[path] != self._stamps.get(path)]
        while (is_last or self._wanted(step, changed)) and time.monotonic() < deadline:
            time.sleep(THREAD_SECONDS if threads else QUIET_SECONDS)
            if stamps == (stamps := self._scan()):
                break
            changed = [path for path in stamps if stamps[path] != self._stamps.get(path)]
        for path in changed:
            with suppress(OSError):
                self._note_if_log(path, stamps[path])
        self._stamps = stamps
        if step is not None and (paths := tuple(sorted(set(changed) - self.logs))):
            wanted = self._wanted(step, paths)
            self._counts.update(set(wanted.values()))
            files, size = self._read(wanted), sum(stamps[path].size for path in paths)
            heavy = [p for p in paths if stamps[p].size >= LARGE or _has_tensors(self._root / p)]
            unread = (p for p in heavy if p in wanted and str(_unit(Path(p))) not in files)
            self._found.append(Save(step, paths, files, tuple(unread), size, bool(heavy)))

    def _wanted(self, step: int | None, paths: Iterable[str]) -> dict[str, tuple[int, str]]:
        passed = sum(step is not None and step >= stop for stop in self._stops)
        sorts = {path: (passed, sort_of(path)) for path in paths if path not in self.logs}
        return {p: sort for p, sort in sorts.items() if passed and self._counts[sort] < self._most}

    def _scan(self) -> dict[str, _Stamp]:
        stamps = {}
        for parent, _, names in os.walk(self._root):
            for name in names:
                path = os.path.relpath(os.path.join(parent, name), self._root)
                with suppress(OSError):
                    if not LOG.search(path) and (self._root / path).is_file():
                        status = (self._root / path).stat()
                        stamps[path] = _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
        return stamps

    def _note_if_log(self, path: str, stamp: _Stamp) -> None:
        old = self._stamps.get(path)
        with (self._root / path).open("rb") as file:
            if old and old.inode == stamp.inode and 0 < old.size < stamp.size:
                file.seek(max(0, old.size - TAIL))
                grew = file.read(min(old.size, TAIL)) == self._tails.get(path)
                if grew and b"\n" in self._tails[path] and not formats.recognise(self._root / path):
                    self.logs.add(path)
            file.seek(max(0, stamp.size - TAIL))
            self._tails[path] = file.read(TAIL)

    def _read(self, paths: Iterable[str]) -> dict[str, dict[str, Saved]]:
        files = {}
        for path in dict.fromkeys(_unit(self._root / each) for each in paths):
            # What cannot be read is not compared, and the verdict counts what was.
            with suppress(CheckpointError, OSError, ValueError, EOFError, zipfile.BadZipFile):
                if entries := _entries(path):
                    files[os.path.relpath(path, self._root)] = entries
        return files


def _unit(path: Path) -> Path:
    """The file, or the folder if it is one part of a sharded checkpoint."""
    return path.parent if dcp.FILE.fullmatch(path.name) or flex.FILE.fullmatch(path.name) else path


def _has_tensors(path: Path) -> bool:
    with suppress(OSError):
        is_known = _unit(path) != path or formats.recognise(path) not in (None, "index")
        return is_known or path.suffix.lower() in (".npy", ".npz")
    return False


def _entries(path: Path) -> dict[str, Saved]:
    if path.suffix.lower() in (".npy", ".npz"):
        return _of_numpy(path)
    contents = Contents()
    if (kind := formats.recognise(path)) and kind != "index":  # an index's parts are read singly
        contents.add(formats.read(path, kind), f"{path.stem}/")
    elif path.suffix.lower() == ".json":
        contents.add(read_json(path), f"{path.stem}/")
    if any("_load_from_bytes" in str(v) for v in contents.values.values() if isinstance(v, Inert)):
        return {}  # Torch's tensors in a plain pickle, which no reader takes apart
    found = {}
    for name in (*contents.tensors, *contents.values):
        kind, short = KINDS.get(kinds.kind_of(name, contents) or ""), name[len(path.stem) + 1 :]
        if tensor := contents.tensors.get(name):
            is_generator = (tensor.dtype, tensor.size) in GENERATORS
            found[short or name] = _of_tensor("rng" if is_generator else kind or "extra", tensor)
        elif kind != "rng" and not kinds.GENERATOR.search(name):
            value = contents.values[name]
            # Not a time, nor a private count of calls, nor the 0 that says that nothing was loaded.
            is_counter = type(value) is int and 0 < value < 10**9 and not re.search(r"\b_", name)
            mark = digest(repr(value).encode())
            found[short or name] = Saved("counter" if is_counter else "value", mark)
    return found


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
