"""Says where the values of one model's tensor lie in another model's tensors.

A port may fuse, split, transpose or interleave the original's tensors, and may cut them into
shards by hand. Each of those is a list of rectangles, if the tensors are seen as matrices.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sameloss.common.arrays import Array


@dataclass(frozen=True)
class Block:
    """A rectangle of a tensor's matrix that is also one of the matrix of `source`."""

    source: str
    row: int
    column: int
    source_row: int
    source_column: int
    height: int
    width: int
    transposed: bool = False  # whether the tensor's matrix is transposed first

    def within(self, values: Array) -> Array:
        """View the rectangle in the tensor, which must be contiguous."""
        matrix = as_matrix(values).T if self.transposed else as_matrix(values)
        return matrix[self.row : self.row + self.height, self.column : self.column + self.width]

    def within_source(self, values: Array) -> Array:
        rows = slice(self.source_row, self.source_row + self.height)
        return as_matrix(values)[rows, self.source_column : self.source_column + self.width]


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    axis = _first_column_axis(shape)
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def as_matrix(values: Array) -> Array:
    return values.reshape(matrix_shape(values.shape))


def slab(
    source: str, shape: Sequence[int], axis: int, start: int, source_start: int, length: int
) -> Block | None:
    """Place a range of one axis, where the other axes are whole. None if that is no rectangle."""
    height, width = matrix_shape(shape)
    if axis == _first_column_axis(shape):
        step = width // shape[axis]
        return Block(source, 0, start * step, 0, source_start * step, height, length * step)
    step = height // shape[0]
    rows = Block(source, start * step, 0, source_start * step, 0, length * step, width)
    return None if axis else rows


def joined(
    ours: Sequence[int], theirs: Sequence[int], groups: int
) -> Iterator[tuple[int, int, int, int, int]]:
    """Line up two lists of tensors that are the same when each is joined by rows, by `groups`.

    The arguments are their numbers of rows. Yield a tensor and its first row on our side, the same
    on theirs, and the number of rows that they share from there."""
    for group in range(groups):
        for own, (start, stop) in enumerate(_edges(ours, groups)):
            for other, (first, last) in enumerate(_edges(theirs, groups)):
                if (count := min(stop, last) - (top := max(start, first))) > 0:
                    row, other_row = group * (stop - start), group * (last - first)
                    yield own, row + top - start, other, other_row + top - first, count


def area(blocks: Sequence[Block]) -> int:
    """Count the elements of their source that they cover. Equal rectangles count once."""
    rectangles = {(b.source, b.source_row, b.source_column, b.height, b.width) for b in blocks}
    return sum(height * width for *_, height, width in rectangles)


def _edges(rows: Sequence[int], groups: int) -> Iterator[tuple[int, int]]:
    for index, count in enumerate(rows):
        start = sum(rows[:index]) // groups
        yield start, start + count // groups


def _first_column_axis(shape: Sequence[int]) -> int:
    """A vector is one row. Stacked experts have the rows of all, and a filter has one row."""
    return 1 if len(shape) > 3 else max(len(shape) - 1, 0)
