"""Draws tensors, and ways to shard them."""

import itertools
from dataclasses import replace

import numpy as np

from sameloss.common.state.regions import Region


def spans(size, random):
    """Uneven ones, of which some may be empty."""
    return itertools.pairwise([0, *sorted(random.integers(0, size + 1, 2).tolist()), size])


def tiling(shape, random, transposes=True):
    transposed = transposes and bool(shape) and random.random() < 0.4
    whole = shape[::-1] if transposed else shape
    axes = [spans(size, random) if random.random() < 0.6 else [(0, size)] for size in whole]
    for edges in itertools.product(*axes):
        offset, sizes = tuple(a for a, _ in edges), tuple(b - a for a, b in edges)
        box = Region(whole, offset, sizes, None, transposed)
        is_flat = shape and random.random() < 0.5
        yield from (replace(box, flat=s) for s in spans(box.size, random)) if is_flat else [box]


def tensor(shape, dtype, random):
    return np.asarray(100 * random.standard_normal(shape)).astype(dtype)
