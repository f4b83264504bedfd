"""Approximate summaries of tensors, from which their distance can be told."""

import functools
import math

import numpy as np

from sameloss.common.arrays import Array
from sameloss.common.state.regions import Region

WIDTH = 509  # a prime, so that a sketch's rows do not line up with those of a tensor
AT_ONCE = 128 * WIDTH  # what fits in a cache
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
    signs = _signs(1 << (first + flat.size // WIDTH + 2).bit_length())[first:]
    for at in range(-left, flat.size, AT_ONCE):
        piece, skipped = unmasked(flat[max(at, 0) : at + AT_ONCE]), max(-at, 0)
        rows = np.zeros((math.ceil((skipped + piece.size) / WIDTH), WIDTH))
        rows.reshape(-1)[skipped : skipped + piece.size] = piece
        sums += np.einsum("i,ij", signs[: len(rows)], rows)[: len(sums)]
        signs = signs[len(rows) :]
    return sums


def unmasked(values: Array) -> Array:
    """Put zeros where the values are masked out."""
    if values.dtype.kind != "f" or -MASKED < float(values.min()) <= float(values.max()) < MASKED:
        return values
    return np.where(np.abs(values, dtype=np.float64) >= MASKED, 0, values)


@functools.cache
def _signs(count: int) -> Array:
    """One for each row. A longer list starts with the same ones."""
    return np.random.RandomState(0).choice((-1.0, 1.0), count)
