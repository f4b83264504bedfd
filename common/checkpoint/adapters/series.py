"""Finds the files of `torch.save` whose paths differ only in the number of a rank."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.errors import CheckpointError

_WORD = r"(?<![a-z])(?<!lora.)((?:[a-z]p_)?rank|shard|[tmpdce]p)[-_]?"
RANK = re.compile(rf"{_WORD}(\d{{1,7}})(?!\d)", re.I)
LAST_NUMBER = re.compile(r"()(?<!\d)(\d{1,7})(?=\D*$)")
WORLD = re.compile(r"world_size_(\d{1,7})(?!\d)")  # as verl names its files
OF_COUNT = re.compile(r"^[-_]of[-_](\d{1,7})(?!\d)")  # in the text after a rank's number
WORD = re.compile(rf"{_WORD}$", re.I)  # in the text before it
AMBIGUOUS = ("ep", "cp")  # more often an epoch and a checkpoint
AXES = {"mp": "tp", "shard": "rank"}


@dataclass
class Series:
    folder: Path  # that has the files, or a folder for each rank
    texts: tuple[str, ...]  # of a file's path from there, around its numbers
    numbers: dict[Path, tuple[str, ...]]  # in the order of the ranks
    parts: dict[Path, Contents]
    says_rank: bool  # whether the names say that their numbers are ranks

    @property
    def axes(self) -> list[str]:
        """What each number counts, such as `tp`, `dp` or just `rank`."""
        words = (m[1].lower() if (m := WORD.search(each)) else "rank" for each in self.texts[:-1])
        return [AXES.get(axis := each.removesuffix("_rank"), axis) for each in words]

    @property
    def has_pieces(self) -> bool:
        return any(part.pieces for part in self.parts.values())

    @property
    def world(self) -> int:
        """The number of ranks, if the names give it."""
        matches = (*map(WORLD.search, self.texts), *map(OF_COUNT.match, self.texts[1:]))
        return next((int(each[1]) for each in matches if each), 0)

    @property
    def stem(self) -> str:
        """The files' name without the rank, such as `model`."""
        *before, last = (OF_COUNT.sub("", each) for each in self.texts)
        name = "".join(WORD.sub("", each) for each in before) + last
        return WORLD.sub("", re.sub(r"\.\w*$", "", name.rpartition("/")[2])).strip("-_.")

    def __str__(self) -> str:
        return str(self.folder / "*".join(self.texts))

    def first(self, at: int) -> int:
        """The number of the first rank. Names such as `shard_1_of_4` may count from 1."""
        return min(1, *self.along(at)) if OF_COUNT.match(self.texts[at + 1]) else 0

    def along(self, at: int) -> set[int]:
        return {int(each[at]) for each in self.numbers.values()}

    def require(self, count: int) -> None:
        """Require at least so many ranks, and no gap. One number in a name lets us name a file."""
        count = max(count, self.world)
        if len(self.texts) == 2:
            self.require_along(0, count)
        elif len(self.parts) < count:
            raise CheckpointError(f"{self} has {len(self.parts)} of {count} ranks' files")

    def require_along(self, at: int, count: int = 0) -> None:
        ranks, first = self.along(at), self.first(at)
        rank = next(each for each in range(first, len(ranks) + 2) if each not in ranks)
        if rank < max(first + count, *ranks):
            numbers = [*next(iter(self.numbers.values())), ""]
            numbers[at] = f"{rank:0{min(len(each[at]) for each in self.numbers.values())}}"
            lost = "".join(map(str.__add__, self.texts, numbers))
            raise CheckpointError(f"{self.folder / lost} is missing: the save is unfinished")


def find(
    parts: Mapping[Path, Contents], root: Path, is_split: Callable[[Contents], bool]
) -> Iterator[Series]:
    """`is_split` says whether a file has parts of tensors, and so must be a rank's."""
    rest = {p: part for p, part in parts.items() if part.files.get(p, "").startswith("torch.save")}
    named = list(_grouped(rest, ((path, _cut(path, root, RANK)) for path in rest), True))
    sharded = {each.folder for each in named if any(map(is_split, each.parts.values()))}
    for each in named:
        if ranks := _ranks(each, each.folder in sharded):
            cuts = ((path, _cut_only(each, path, ranks)) for path in each.parts)
            yield from _grouped(parts, cuts, True)
            for path in each.parts:
                del rest[path]
    yield from _grouped(rest, ((path, _cut(path, root, LAST_NUMBER)) for path in rest), False)


def _ranks(series: Series, is_sharded: bool) -> list[int]:
    """Which of the numbers are ranks. The others may be an epoch, a degree or a LoRA's rank."""
    axes = dict(enumerate(series.axes))
    counted = {at for at in axes if series.first(at) in series.along(at)}
    # If the very first rank is there, a number that does not start at 0 has lost no file.
    may_lack_first = is_sharded and not any(axes[at] == "rank" for at in counted)
    return [
        at
        for at, axis in axes.items()
        if (_is_in_mesh(series, at) if axis in AMBIGUOUS else at in counted or may_lack_first)
    ]


def _is_in_mesh(series: Series, at: int) -> bool:
    """Whether files that differ only in this number are from different places of a mesh."""
    seen: dict[tuple[str, ...], object] = {}
    for path, numbers in series.numbers.items():
        places = {each.place for each in series.parts[path].pieces.values()}
        if seen.setdefault(numbers[:at] + numbers[at + 1 :], places) != places:
            return True
    return False


Cut = tuple[Path, list[str]]  # a folder, and the path from there as texts and numbers in turn


def _grouped(
    parts: Mapping[Path, Contents], cuts: Iterable[tuple[Path, Cut | None]], says_rank: bool
) -> Iterator[Series]:
    found: dict[tuple[Path, tuple[str, ...]], dict[Path, tuple[str, ...]]] = defaultdict(dict)
    for path, cut in cuts:
        if cut:
            found[cut[0], tuple(cut[1][::2])][path] = tuple(cut[1][1::2])
    for (folder, texts), files in found.items():
        ordered = dict(sorted(files.items(), key=lambda each: list(map(int, each[1]))))
        yield Series(folder, texts, ordered, {path: parts[path] for path in ordered}, says_rank)


def _cut(path: Path, root: Path, pattern: re.Pattern[str]) -> Cut | None:
    """Cut a path at the numbers in its name, and in the name of its folder if that is a rank's."""
    folders = [path.parent] if path.parent == root else [path.parent, path.parent.parent]
    for folder in reversed(folders) if pattern is RANK else folders:
        name = path.relative_to(folder).as_posix()
        if spans := [match.span(2) for match in pattern.finditer(name)]:
            edges = [0, *(at for span in spans for at in span), len(name)]
            return _lowest(folder, [name[start:stop] for start, stop in pairwise(edges)])
    return None


def _cut_only(series: Series, path: Path, ranks: list[int]) -> Cut:
    """Make the other numbers a part of the text."""
    cut = [series.texts[0]]
    for at, (number, text) in enumerate(zip(series.numbers[path], series.texts[1:], strict=True)):
        if at in ranks:
            cut += [number, text]
        else:
            cut[-1] += number + text
    return _lowest(series.folder, cut)


def _lowest(folder: Path, cut: list[str]) -> Cut:
    below, _, start = cut[0].rpartition("/")
    return folder / below, [start, *cut[1:]]
