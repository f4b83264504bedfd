"""Joins a user's live tensors to the stored ones, through the mapping, ties and orientation."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from sameloss.common.arrays import Array, Shape
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.mapping.arranging import Arrangement
from sameloss.common.checkpoint.mapping.files import Given, load_mapping
from sameloss.common.checkpoint.mapping.rules import Match
from sameloss.common.checkpoint.tensorfile import CODES
from sameloss.common.errors import UsageError, require
from sameloss.common.state.dtypes import dtype_of
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.live.protocol import ModelTensor
from sameloss.suite.live.reader import Reader

MEAN, COUNT = "running_mean", "num_batches_tracked"
# For each batch norm that counts no batches: the count that was loaded, until the next save.
CARRIED_COUNTS: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()


@dataclass
class Link:
    """Tensors of the model and stored ones that are the same, when each side is joined by rows."""

    parts: list[ModelTensor]
    arrangement: Arrangement
    names: list[list[str]] = field(default_factory=list)  # of each; several if it is tied

    @property
    def label(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Those of the stored tensors."""
        return self.arrangement.stored

    def from_stored(self, tensors: Sequence[StoredTensor]) -> list[Array]:
        pairs = zip(self.parts, self.arrangement.from_stored(tensors), strict=True)
        return [part.from_neutral(each.read()) for part, each in pairs]


class LinkedModel:
    """A user's model and optimizer as links. What stands in the way gathers in `problems`."""

    def __init__(self, model: Any, optimizer: Any, mapping: Given) -> None:
        self.reader = reader = _reader_of(model)
        _, unwrapped = next(reader.neutral_layers(model))
        require(
            not reader.models.is_stage(unwrapped),
            "the model is one stage of a pipeline: a portable model needs all of it in one process",
        )
        self.optimizer = None if optimizer is None else reader.access(optimizer)
        self.rules = load_mapping(mapping)
        self.tensors = {each.name: each for each in reader.neutral_tensors(model)}
        matches, self.problems = self.rules.apply({n: t.shape for n, t in self.tensors.items()})
        self._links: dict[tuple[int, ...], Link] = {}
        for match in matches:
            self._add(match)
        self.links = list(self._links.values())
        self._held = {id(each) for each in self.optimizer.parameters} if self.optimizer else set()
        self._check_uniqueness()
        self._check_optimizer()

    def holds(self, part: ModelTensor) -> bool:
        return id(part.tensor) in self._held and not part.is_buffer

    def trains(self, part: ModelTensor) -> bool:
        return self.holds(part) and self.reader.tensors.needs_gradient(part.tensor)

    def counts_to_carry(self) -> dict[str, Any]:
        """The batch norms that count no batches, by the stored name that their count would have."""
        found = {}
        for link in self.links:
            part, name = link.parts[0], link.names[0][0]
            is_mean = part.name.endswith(MEAN) and name.endswith(MEAN)
            if is_mean and part.name.removesuffix(MEAN) + COUNT not in self.tensors:
                found[name.removesuffix(MEAN) + COUNT] = part.layer
        return found

    def require_no_problems(self, what: str) -> None:
        if self.problems:
            raise UsageError("\n  ".join([f"{what}:", *dict.fromkeys(self.problems)]))

    def _add(self, match: Match) -> None:
        parts = [self.tensors[name] for name in match.own]
        for part in parts:
            if obstacle := self.reader.tensors.obstacle(part.tensor):
                self.problems.append(f"{part.name} {obstacle}")
            elif (dtype := dtype_of(part.tensor)) not in CODES:
                self.problems.append(f"{part.name} is {dtype}, which a portable model cannot hold")
        try:
            arrangement = Arrangement.of(match, [part.shape for part in parts])
        except UsageError as error:
            self.problems.append(str(error))
            return
        new = Link(parts, arrangement, [[] for _ in match.stored])
        link = self._links.setdefault(tuple(id(part.tensor) for part in parts), new)
        if _arrangement(link) != _arrangement(new):
            self.problems.append(f"{new.label} is tied to {link.label}, but is arranged otherwise")
            return
        for names, name in zip(link.names, match.stored, strict=True):
            if link is new or name not in names:
                names.append(name)

    def _check_uniqueness(self) -> None:
        names = Counter(name for link in self.links for each in link.names for name in each)
        self.problems += [f"{n} tensors are mapped to {name}" for name, n in names.items() if n > 1]
        parts = [part for link in self.links for part in link.parts]
        uses = Counter(id(part.tensor) for part in parts)
        self.problems += [
            f"{part.name} is tied, but its names are not all joined to the same tensors"
            for part in parts
            if uses[id(part.tensor)] > 1
        ]

    def _check_optimizer(self) -> None:
        if strangers := self._held - {id(each.tensor) for each in self.tensors.values()}:
            self.problems.append(
                f"the model lacks {len(strangers)} of the optimizer's {len(self._held)} parameters"
            )


def _reader_of(model: object) -> Reader:
    for name in filter(sys.modules.get, FRAMEWORKS):  # noqa: TID251 (never import a new one)
        if isinstance(model, (reader := backend_for(name).reader()).models.LAYER):
            return reader
    raise UsageError(
        f"the model must be a Torch module or a Paddle layer, not {type(model).__name__}"
    )


def _arrangement(link: Link) -> object:
    match = link.arrangement.match
    return link.shapes, match.groups, [part.transposed != match.transposed for part in link.parts]
