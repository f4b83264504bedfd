"""A summary of an activation that does not depend on how its rows are ordered or split.

It has the largest, the smallest and the mean value of each column, which is a place on the last
axis. Those are the same for any split of the samples or the sequence over ranks and micro-batches,
and copies of the rows do not change them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.sketches import unmasked

LARGEST, SMALLEST, MEAN = range(3)


@dataclass
class Columns:
    rank: int
    rows: int
    flat: Array  # of `table`

    @staticmethod
    def of(values: Array, rank: int) -> "Columns":
        rows = unmasked(values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1))
        table = rows.max(0), rows.min(0), rows.mean(0, dtype=np.float64)
        return Columns(rank, len(rows), np.concatenate(table, dtype=np.float64))

    @property
    def width(self) -> int:
        return len(self.flat) // 3

    @property
    def table(self) -> Array:
        return self.flat.reshape(3, -1)


def pooled(parts: Sequence[Columns]) -> Columns:
    """Summarise the rows of all the parts, which have the same width."""
    tables, rows = np.stack([each.table for each in parts]), [each.rows for each in parts]
    mean = np.average(tables[:, MEAN], 0, rows)
    flat = np.concatenate([tables[:, LARGEST].max(0), tables[:, SMALLEST].min(0), mean])
    return Columns(parts[0].rank, sum(rows), flat)
