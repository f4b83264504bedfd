"""Approximate summaries of tensors, from which their distance can be told."""

import math

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.regions import Region

WIDTH = 509  # a prime, so that a sketch's rows do not line up with those of a tensor
AT_ONCE = 2048 * WIDTH
MASKED = 1e30  # anything as large stands for "masked out", and would drown the other values


def sketch(values: Array, region: Region | None = None) -> Array:
    """Fold a tensor, or the shard of one in `region`, into WIDTH sums with fixed random signs.

    Every element counts, and the distance between two sketches is that between their tensors to
    within a few percent. Sketches are linear: that of an update is the difference of two, and those
    of a tensor's shards add up to its own.
    """
    region, parts = region or Region.all_of(values.shape), 2 if values.dtype.kind == "c" else 1
    sums = np.zeros(min(WIDTH, parts * math.prod(region.whole)))
    if not values.size:
        return sums
    start, run = region.as_run(values)
    first, left = divmod(parts * start, WIDTH)
    flat = np.ascontiguousarray(run).view(run.real.dtype)
    signs = np.random.RandomState(0)
    signs.choice(2, first)  # those of the rows before the shard
    for at in range(-left, flat.size, AT_ONCE):
        piece, skipped = flat[max(at, 0) : at + AT_ONCE], max(-at, 0)
        rows = np.zeros((math.ceil((skipped + piece.size) / WIDTH), WIDTH))
        rows.reshape(-1)[skipped : skipped + piece.size] = piece
        rows[np.abs(rows) >= MASKED] = 0
        rows *= signs.choice((-1.0, 1.0), (len(rows), 1))
        sums += rows.sum(axis=0)[: len(sums)]
    return sums
