"""Joins a user's tensors to the stored ones, through the mapping and the ties."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint import manifest
from sameloss.common.checkpoint.mapping import files
from sameloss.common.checkpoint.mapping.arranging import Arrangement
from sameloss.common.checkpoint.mapping.rules import Match
from sameloss.common.checkpoint.tensorfile import CODES
from sameloss.common.errors import UsageError, require
from sameloss.suite.portable.local import Given, LocalModel, LocalTensor
from sameloss.suite.portable.outline import Outline, Report, WholeTensor

MEAN, COUNT = "running_mean", "num_batches_tracked"
# For each batch norm that counts no batches: the count that was loaded, until the next save.
CARRIED_COUNTS: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()


@dataclass
class Link:
    """Tensors of the model and stored ones that are the same, when each side is joined by rows."""

    parts: list[WholeTensor]
    arrangement: Arrangement
    names: list[list[str]] = field(default_factory=list)  # of each; several if it is tied

    @property
    def label(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Those of the stored tensors."""
        return self.arrangement.stored

    def shares_a_chunk(self, other: "Link") -> bool:
        """If not, the two are on different stages, which can tie weights only by keeping copies."""
        own = {chunk for part in self.parts for chunk in part.chunks}
        return any(not own.isdisjoint(part.chunks) for part in other.parts)


class LinkedModel:
    """A user's model and optimizer as links. What stands in the way gathers in `problems`.

    `tensors` and `links` are those of all ranks together, and are the same on each.
    """

    def __init__(self, model: Any, optimizer: Any, mapping: files.Given) -> None:
        self.given = Given(model, optimizer)
        self.reader, self.ranks = self.given.reader, self.given.ranks
        outline = self.ranks.shared(self._report, Outline.of)
        self.tensors, self.optimizer = outline.tensors, outline.optimizer  # that is its kind
        self.problems = outline.problems
        self._local: dict[str, list[LocalTensor]] = defaultdict(list)
        for each in self.local.tensors:
            self._local[self.tensors[each.names[0].name].first_name].append(each)
        self._links: dict[tuple[str, ...], Link] = {}
        self.ranks.shared(lambda: self._link(mapping), _require_one_mapping)
        self.problems += self.local.problems

    @property
    def links(self) -> Iterable[Link]:
        return self._links.values()

    def held(self, part: WholeTensor) -> list[LocalTensor]:
        """This rank's shards of a tensor. There are several if its chunks have copies."""
        return self._local.get(part.first_name, [])

    def counts_to_carry(self) -> Iterator[tuple[str, list[Any]]]:
        """The stored name of each count that a batch norm lacks, with this rank's such layers."""
        for link in self.links:
            part, name = link.parts[0], link.names[0][0]
            is_mean = part.name.endswith(MEAN) and name.endswith(MEAN)
            if is_mean and part.name.removesuffix(MEAN) + COUNT not in self.tensors:
                yield name.removesuffix(MEAN) + COUNT, [e.part.layer for e in self.held(part)]

    def require_no_problems(self, what: str) -> None:
        """Raise the problems of all ranks, on each."""
        self.ranks.shared(lambda: self.problems, lambda found: refuse(what, chain(*found)))

    def _report(self) -> Report:
        self.local = LocalModel(self.given)
        return self.local.report

    def _link(self, mapping: files.Given) -> str:
        self.rules = files.load_mapping(mapping)
        matches, problems = self.rules.apply({n: t.shape for n, t in self.tensors.items()})
        self.problems += problems
        for match in matches:
            self._add(match)
        self._check_uniqueness()
        return manifest.digest(repr(matches))

    def _add(self, match: Match) -> None:
        parts = [self.tensors[name] for name in match.own]
        for part in parts:
            if part.obstacle:
                self.problems.append(f"{part.name} {part.obstacle}")
            elif part.dtype not in CODES:
                self.problems.append(
                    f"{part.name} is {part.dtype}, which a portable model cannot hold"
                )
        try:
            arrangement = Arrangement.of(match, [part.shape for part in parts])
        except UsageError as error:
            self.problems.append(str(error))
            return
        new = Link(parts, arrangement, [[] for _ in match.stored])
        link = self._links.setdefault(tuple(part.first_name for part in parts), new)
        if _arrangement(link) != _arrangement(new):
            self.problems.append(f"{new.label} is tied to {link.label}, but is arranged otherwise")
            return
        for names, name in zip(link.names, match.stored, strict=True):
            if link is new or name not in names:
                names.append(name)

    def _check_uniqueness(self) -> None:
        users: dict[str, list[Link]] = defaultdict(list)
        for link in self.links:
            for name in chain(*link.names):
                users[name].append(link)
        self.problems += [
            f"{len(links)} tensors are mapped to {name}"
            for name, links in users.items()
            if any(a.shares_a_chunk(b) for at, a in enumerate(links) for b in links[:at])
        ]
        parts = [part for link in self.links for part in link.parts]
        uses = Counter(part.first_name for part in parts)
        self.problems += [
            f"{part.name} is tied, but its names are not all joined to the same tensors"
            for part in parts
            if uses[part.first_name] > 1
        ]


def refuse(what: str, problems: Iterable[str]) -> None:
    if distinct := dict.fromkeys(problems):
        raise UsageError("\n  ".join([f"{what}:", *distinct]))


def _require_one_mapping(digests: Sequence[str]) -> None:
    require(len(set(digests)) == 1, "the ranks' mappings differ: pass the same one on every rank")


def _arrangement(link: Link) -> object:
    match = link.arrangement.match
    return link.shapes, match.groups, [part.transposed != match.transposed for part in link.parts]
