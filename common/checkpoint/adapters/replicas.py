"""Compares the copies of a tensor that several ranks have saved."""

from collections.abc import Sequence
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.formats.views import View
from sameloss.common.wording import abridged


class Replicas:
    """Takes one copy of each tensor, and remembers the files whose copies differ from it."""

    def __init__(self) -> None:
        self._differing: dict[tuple[Path, Path], dict[str, None]] = {}

    def one_of(self, name: str, copies: Sequence[tuple[Path, StoredTensor]]) -> StoredTensor:
        """The first of the copies, each of which is given with its file."""
        (file, first), *others = copies
        if differing := next((path for path, each in others if not are_equal(first, each)), None):
            self._differing.setdefault((file, differing), {})[name] = None
        return first

    def faults(self) -> list[str]:
        """One line for each pair of files, for `RankFiles.unusable`."""
        return [
            f"the replicas of {abridged(list(names))} differ between {one} and {other}"
            for (one, other), names in self._differing.items()
        ]


def are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    """Whether they have the same bits. Records with the same checksum need not be read for that."""
    if (places := _places(one)) is not None and places == _places(other):
        return True
    return one.has_same_bits(other)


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
