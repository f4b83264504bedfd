"""Measures the gap between an activation of the original and one of the port, in any layouts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.columns import LARGEST, MEAN, SMALLEST, Columns, pooled
from sameloss.common.state.distances import distance, size
from sameloss.suite.check.probe.trace import Value

CLEAR = 4  # a value must be so many times its bound to show a factor
NEAR = 1e-3  # how close two norms or factors must be to count as the same


class Compared(NamedTuple):
    """Two values in one form: as sketches, or as tables of their columns."""

    ours: Array
    theirs: Array
    twins: list[Array]  # the original's in its other runs
    parts: Sequence[tuple[Columns, slice]] = ()  # each of the port's ranks, and its columns

    @property
    def gap(self) -> float:
        return distance(self.ours, self.theirs)

    def shares(self, bound: float) -> int:
        """Count the ranks whose values add up to the other side's, if they are partial sums. Their
        means add up, while the values are not just scaled."""
        if not self.parts:
            return 0
        a, b = sorted((self.ours[MEAN], self.theirs[MEAN]), key=size)
        count = round(size(b) / size(a)) if 0 < size(a) <= size(b) < math.inf else 0
        fits = count > 1 and distance(a * count, b) <= min(bound, size(b) / 10)
        scaled = (distance(self.ours * factor, self.theirs) for factor in (count, 1 / (count or 1)))
        return count if fits and min(scaled) > count * bound else 0

    def strays(self, bound: float) -> list[int]:
        """List the port's ranks that have values beyond the original's."""
        found = []
        for part, columns in self.parts:
            above = part.table[LARGEST] - self.ours[LARGEST, columns]
            below = self.ours[SMALLEST, columns] - part.table[SMALLEST]
            if not size(np.maximum(np.maximum(above, below), 0)) <= bound:
                found.append(part.rank)
        return found


def compared(ours: Value, theirs: Value, twins: Sequence[Value]) -> Iterator[Compared]:
    """Yield the two in each form that they may have in common."""
    if ours.is_float != theirs.is_float or any(
        each.shape[-1:] != ours.shape[-1:] for each in twins
    ):
        return
    if not (ours.columns and theirs.columns):
        if comparable(ours, theirs) and all(each.shape == ours.shape for each in twins):
            for form in (theirs.sketch, theirs.swapped):
                if form is not None:
                    yield Compared(ours.sketch, form, [each.sketch for each in twins])
        return
    width = max(ours.columns[0].width, theirs.columns[0].width)
    originals = [list(side_by_side(each.columns, width)) for each in (ours, *twins)]
    for (own, _), *others in zip(*originals, strict=False):
        for other, parts in side_by_side(theirs.columns, width):
            yield Compared(own, other, [table for table, _ in others], parts)


def comparable(ours: Value, theirs: Value) -> bool:
    """Whether they have the same shape, but for merged or swapped leading axes."""
    a, b = ours.shape, theirs.shape
    is_swapped = theirs.swapped is not None and a == [b[1], b[0], *b[2:]]
    is_merged = len(a) != len(b) and math.prod(a) == math.prod(b)
    is_flat = min(len(a), len(b)) < 2
    return ours.is_float == theirs.is_float and (
        a == b or is_swapped or (is_merged and (is_flat or a[-1] == b[-1]))
    )


def factor_of(ours: Array | None, theirs: Array | None, bound: float) -> float | None:
    """Find the factor that turns ours into theirs within the bound, if there is one."""
    if ours is None or theirs is None or ours.size < 2 or not size(ours) > CLEAR * bound:
        return None
    if distance(ours, theirs) <= bound:
        return 1.0
    factor = float(np.vdot(ours, theirs) / np.vdot(ours, ours))
    return factor if factor and distance(ours * factor, theirs) <= abs(factor) * bound else None


def side_by_side(
    ranks: Sequence[Columns], width: int
) -> Iterator[tuple[Array, list[tuple[Columns, slice]]]]:
    """Join the ranks' columns to a table of that width, in each way that a mesh could cut them."""
    own = ranks[0].width
    count = width // own
    if width % own or len(ranks) % count:
        return
    copies = len(ranks) // count
    for stride in (n for n in range(1, copies + 1) if not copies % n) if count > 1 else [1]:
        places = [at // stride % count for at in range(len(ranks))]
        placed = list(zip(ranks, places, strict=True))
        tables = [pooled([r for r, at in placed if at == index]).table for index in range(count)]
        yield np.hstack(tables), [(r, slice(at * own, (at + 1) * own)) for r, at in placed]
