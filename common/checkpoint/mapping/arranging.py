"""Rearranges tensors as one match of a mapping says. No value is read for that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredTensor
from sameloss.common.checkpoint.mapping.rules import Match, Side
from sameloss.common.errors import UsageError
from sameloss.common.state.blocks import joined
from sameloss.common.wording import abridged


@dataclass(frozen=True)
class Arrangement:
    """A match with the shapes of both its sides.

    The tensors that it is given may lack shards, as one rank's do. So do those that it returns.
    """

    match: Match
    own: tuple[Shape, ...]
    stored: tuple[Shape, ...]

    @classmethod
    def of(cls, match: Match, own: Sequence[Shape]) -> "Arrangement":
        """Work out the stored shapes. Raises UsageError if the rule does not fit the model's."""
        experts = [_shapes(match, own, each, "own") for each in range(match.experts)]
        is_stack = match.stacked != "own" or {shape[:1] for shape in own} == {(match.experts,)}
        shapes = _cut(experts[0], match.shares, match.groups)
        if shapes is None or not is_stack or experts.count(experts[0]) < len(experts):
            raise UsageError(
                f"{' + '.join(match.own[:3])} cannot become {abridged(match.stored, 3)}: the rows "
                f"of {' + '.join(str(list(shape)) for shape in dict.fromkeys(own))} do not join, "
                f"or do not divide as {':'.join(map(str, match.shares))}"
                + (f" in each of {match.groups} groups" if match.groups > 1 else "")
            )
        if match.stacked == "stored":
            return cls(match, tuple(own), tuple((match.experts, *shape) for shape in shapes))
        return cls(match, tuple(own), tuple(shapes * match.experts))

    @property
    def of_one_expert(self) -> tuple[list[Shape], list[Shape]]:
        """The shapes that are joined by rows: the model's after any transpose, and the stored."""
        return _shapes(self.match, self.own, 0, "own"), _shapes(
            self.match, self.stored, 0, "stored"
        )

    def to_stored(self, own: Sequence[StoredTensor]) -> list[StoredTensor]:
        shapes, groups = self.of_one_expert[1], self.match.groups
        experts = [_regrouped(self._turned(e), shapes, groups) for e in self._experts(own, "own")]
        return self._gathered(experts, "stored")

    def from_stored(self, stored: Sequence[StoredTensor]) -> list[StoredTensor]:
        shapes, groups = self.of_one_expert[0], self.match.groups
        experts = self._experts(stored, "stored")
        return self._gathered([self._turned(_regrouped(e, shapes, groups)) for e in experts], "own")

    def _experts(
        self, tensors: Sequence[StoredTensor], side: Side
    ) -> Iterator[Sequence[StoredTensor]]:
        for expert in range(self.match.experts):
            own = self.match.of_expert(tensors, expert, side)
            yield [slicing.indexed(e, expert) for e in own] if self.match.stacked == side else own

    def _gathered(self, experts: list[list[StoredTensor]], side: Side) -> list[StoredTensor]:
        if self.match.stacked == side:
            return [slicing.stacked(each) for each in zip(*experts, strict=True)]
        return [tensor for each in experts for tensor in each]

    def _turned(self, tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
        return [slicing.transposed(each) if self.match.transposed else each for each in tensors]


def _shapes(match: Match, shapes: Sequence[Shape], expert: int, side: Side) -> list[Shape]:
    own = match.of_expert(shapes, expert, side)
    own = [shape[1:] for shape in own] if match.stacked == side else own
    return [shape[::-1] if match.transposed and side == "own" else shape for shape in own]


def _cut(shapes: list[Shape], shares: Sequence[int], groups: int) -> list[Shape] | None:
    """The shapes after joining by rows and cutting by `shares`, or None if that cannot be."""
    if len(shapes) == len(shares) == 1:
        return shapes
    if not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
        return None
    rows, whole = sum(shape[0] for shape in shapes), sum(shares)
    if any(not shape[0] or shape[0] % groups for shape in shapes):
        return None
    if any(rows * share % (whole * groups) for share in shares):
        return None
    return [(rows * share // whole, *shapes[0][1:]) for share in shares]


def _regrouped(
    tensors: Sequence[StoredTensor], shapes: Sequence[Shape], groups: int
) -> list[StoredTensor]:
    if len(tensors) == len(shapes) == 1:
        return list(tensors)
    runs: list[list[StoredTensor]] = [[] for _ in shapes]
    rows = [shape[0] for shape in shapes], [each.shape[0] for each in tensors]
    for target, _, source, start, count in joined(*rows, groups):
        runs[target].append(slicing.narrowed(tensors[source], 0, start, count))
    return [slicing.concatenated(each) for each in runs]
