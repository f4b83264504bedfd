"""Finds the files of `torch.save` whose paths differ only in the number of a rank."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.errors import CheckpointError

RANK = re.compile(
    r"(?<![a-z])(?<!lora.)((?:[a-z]p_)?rank|shard|[tpdce]p)[-_]?(\d{1,7})(?!\d)", re.I
)
LAST_NUMBER = re.compile(r"()(?<!\d)(\d{1,7})(?=\D*$)")
WORLD = re.compile(r"world_size_(\d{1,7})(?!\d)")  # as verl names its files
OF_COUNT = re.compile(r"(?<=\d)[-_]of[-_](\d{1,7})(?!\d)")


@dataclass
class Series:
    folder: Path  # that has the files, or a folder for each rank
    texts: tuple[str, ...]  # of a file's path from there, around its numbers
    numbers: dict[Path, tuple[str, ...]]  # in the order of the ranks
    parts: dict[Path, Contents]
    says_rank: bool  # whether the names say that their numbers are ranks

    @property
    def world(self) -> int:
        """The number of ranks, if the names give it."""
        sample = "0".join(self.texts)
        match = WORLD.search(sample) or OF_COUNT.search(sample)
        return int(match[1]) if match else 0

    @property
    def stem(self) -> str:
        """The files' name without the rank, such as `model`."""
        name = Path(OF_COUNT.sub("", next(iter(self.parts)).stem)).name
        bare = (RANK if self.says_rank else LAST_NUMBER).sub("", WORLD.sub("", name))
        return bare.strip("-_.")

    def __str__(self) -> str:
        return str(self.folder / "*".join(self.texts))

    def require(self, count: int) -> None:
        """Require at least so many ranks, and no gap. One number in a name lets us name a file."""
        count = max(count, self.world)
        if len(self.texts) > 2:
            if len(self.parts) < count:
                raise CheckpointError(f"{self} has {len(self.parts)} of {count} ranks' files")
            return
        texts = [each[0] for each in self.numbers.values()]
        ranks, width = set(map(int, texts)), min(map(len, texts))
        first = min(1, *ranks) if OF_COUNT.search("0".join(self.texts)) else 0
        rank = next(each for each in range(first, len(ranks) + 2) if each not in ranks)
        if rank < max(first + count, *ranks):
            lost = self.folder / f"{rank:0{width}}".join(self.texts)
            raise CheckpointError(f"{lost} is missing: the save is unfinished")


def find(parts: Mapping[Path, Contents], root: Path) -> Iterator[Series]:
    found: dict[tuple[Path, tuple[str, ...], bool], dict[Path, tuple[str, ...]]] = defaultdict(dict)
    for path, part in parts.items():
        if part.files.get(path, "").startswith("torch.save") and (split := _split(path, root)):
            folder, texts, numbers, says_rank = split
            found[folder, texts, says_rank][path] = numbers
    for (folder, texts, says_rank), files in found.items():
        ordered = dict(sorted(files.items(), key=lambda each: list(map(int, each[1]))))
        yield Series(folder, texts, ordered, {path: parts[path] for path in ordered}, says_rank)


def _split(path: Path, root: Path) -> tuple[Path, tuple[str, ...], tuple[str, ...], bool] | None:
    """Cut a path at the ranks in its name, and in the name of its folder if that is a rank's."""
    is_below = path.parent != root
    folders = [path.parent.parent] if is_below and RANK.search(path.parent.name) else []
    choices = [(each, RANK) for each in (*folders, path.parent)] + [(path.parent, LAST_NUMBER)]
    if is_below:
        choices.append((path.parent.parent, LAST_NUMBER))
    for folder, pattern in choices:
        name = path.relative_to(folder).as_posix()
        if spans := [match.span(2) for match in pattern.finditer(name)]:
            edges = [0, *(at for span in spans for at in span), len(name)]
            cut = [name[start:stop] for start, stop in pairwise(edges)]
            return folder, tuple(cut[::2]), tuple(cut[1::2]), pattern is RANK
    return None
