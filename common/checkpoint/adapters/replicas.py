"""Compares the copies of a tensor that several ranks have saved."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sameloss.common.checkpoint.adapters.rank_files import RankFiles
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor, Value
from sameloss.common.checkpoint.formats.views import View
from sameloss.common.wording import abridged

# Each rank's BatchNorm sees other batches, so these differ in a right run.
STATISTICS = re.compile(r"(^|\.)running_(mean|var)$")


class Replicas:
    """Takes one copy of each tensor, and remembers the files whose copies differ from it."""

    def __init__(self, advice: str = "") -> None:
        self._advice = advice  # which follows each fault
        self._differing: dict[tuple[Path, Path], dict[str, None]] = {}
        self._statistics: dict[Path, dict[str, None]] = {}  # by the file that they are taken from

    def one_of(self, name: str, copies: Sequence[tuple[Path, StoredTensor]]) -> StoredTensor:
        """The first of the copies, each of which is given with its file."""
        (file, first), *others = copies
        if other := next((path for path, each in others if not are_equal(first, each)), None):
            self._add(name, file, other)
        return first

    def value_of(self, name: str, copies: Sequence[tuple[Path, Value]]) -> Value:
        (file, first), *others = copies
        if other := next((path for path, each in others if repr(each) != repr(first)), None):
            self._add(name, file, other)
        return first

    def shared(self, copies: Mapping[Path, Contents], prefix: str = "") -> Contents:
        """One copy of entries that every file should have. Messages give them the prefix."""
        (file, first), *others = copies.items()
        for path, each in others:
            for name in sorted(_names(first) ^ _names(each)):
                self._add(prefix + name, file, path)
        for name in first.tensors:
            tensors = [
                (p, each.tensors[name]) for p, each in copies.items() if name in each.tensors
            ]
            self.one_of(prefix + name, tensors)
        for name in first.values:
            values = [(p, each.values[name]) for p, each in copies.items() if name in each.values]
            self.value_of(prefix + name, values)
        return Contents(dict(first.tensors), dict(first.values))

    def faults(self) -> list[str]:
        """One line for each pair of files, for `RankFiles.unusable`."""
        return [
            f"the replicas of {abridged(list(names))} differ between {one} and {other}"
            + self._advice
            for (one, other), names in self._differing.items()
        ]

    def report(self, files: RankFiles) -> None:
        files.unusable += self.faults()
        for file, names in self._statistics.items():
            files.parts[file].notes.append(
                f"Each rank has its own {abridged(list(names))}. Those in {file} are taken."
            )

    def _add(self, name: str, one: Path, other: Path) -> None:
        if STATISTICS.search(name):
            self._statistics.setdefault(one, {})[name] = None
        else:
            self._differing.setdefault((one, other), {})[name] = None


def _names(part: Contents) -> set[str]:
    return {*part.tensors, *part.values}


def are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    """Whether they have the same bits. Records with the same checksum need not be read for that."""
    if (places := _places(one)) is not None and places == _places(other):
        return True
    return one.has_same_bits(other)


def is_varied(tensor: StoredTensor) -> bool:
    """Whether its first values differ. If they do not, being equal on two ranks means nothing."""
    block = next(tensor.blocks(), np.empty(0))
    return bool((block != block[:1]).any())


def sample(tensor: StoredTensor) -> bytes:
    """Tell pieces apart by their first values. All of a replica is compared later."""
    block = next(tensor.blocks(), None)
    return b"" if block is None else hashlib.sha256(block.tobytes()).digest()


def _places(tensor: StoredTensor) -> list[object] | None:
    """Where its values are, with each record known only by its checksum and length."""
    places: list[object] = [tensor.dtype, tensor.shape]
    for shard in tensor.shards:
        view = shard.array
        if not isinstance(view, View) or view.extent.crc is None or view.then:
            return None
        record = view.extent.crc, view.extent.length
        places.append((shard.region, record, view.shape, view.steps, view.first))
    return places
