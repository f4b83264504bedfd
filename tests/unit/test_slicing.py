"""Slices of stored tensors, against NumPy's, for shards of every kind of region."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.formats.contents import StoredShard, StoredTensor
from sameloss.common.checkpoint.formats.views import Computed, Extent, View
from sameloss.common.state.regions import Region, covers

VALUES = np.arange(4 * 6 * 2).reshape(4, 6, 2)
SHAPES = [(48,), (24, 2), (4, 12), (1, 4, 6, 1, 2), (2, 2, 6, 2), (3, 16), (4, 2, 3, 2)]


@st.composite
def regions(draw, shape):
    """Cover a tensor: by chunks of one axis, each maybe cut again as a flat range."""
    whole = Region.all_of(shape[::-1], True) if draw(st.booleans()) else Region.all_of(shape)
    axis, count = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 3))
    found = []
    for chunk in (whole.chunk(axis, index, count) for index in range(count)):
        cut = draw(st.integers(0, chunk.size))
        found += [chunk.run(0, cut), chunk.run(cut, chunk.size - cut)]
    return found


@st.composite
def tensors(draw):
    shards = []
    for region in draw(regions(VALUES.shape)):
        own = region.cut(VALUES)
        extent = Extent(Path(), 0, own.nbytes, content=own.tobytes())
        array = View(extent, "int64", own.shape) if draw(st.booleans()) else Computed(own.copy)
        shards.append(StoredShard(region, array))
    return StoredTensor("int64", VALUES.shape, tuple(shards))


def assert_holds(tensor, values):
    assert covers(shard.region for shard in tensor.shards)
    np.testing.assert_array_equal(tensor.read(), values, strict=True)
    np.testing.assert_array_equal(np.concatenate([*tensor.blocks()]), values.reshape(-1))


@given(tensors(), st.sampled_from(SHAPES), st.integers(0, 2))
def test_each_operation_gives_what_numpy_gives(tensor, shape, axis):
    turned = slicing.transposed(tensor)
    assert_holds(turned, VALUES.T)
    assert_holds(slicing.reshaped(tensor, shape), VALUES.reshape(shape))
    assert_holds(slicing.reshaped(turned, shape), VALUES.T.reshape(shape))
    assert_holds(slicing.sliced(turned, (1, 2, 1), (1, 3, 2)), VALUES.T[1:, 2:5, 1:3])
    assert_holds(slicing.indexed(tensor, 3), VALUES[3])
    assert_holds(slicing.concatenated([tensor] * 2, axis), np.concatenate([VALUES] * 2, axis))
    assert_holds(slicing.stacked([turned] * 2), np.stack([VALUES.T] * 2))


@given(tensors(), regions(VALUES.shape))
def test_a_region_is_read_from_any_other_regions(tensor, wanted):
    for region in wanted:
        found = slicing.read_region(tensor, region)
        np.testing.assert_array_equal(found, region.cut(VALUES), strict=True)


def test_a_region_needs_only_the_shards_that_it_meets():
    top, bottom = (Region.all_of(VALUES.shape).chunk(0, index, 2) for index in range(2))
    shards = StoredShard(top, Computed(VALUES[:2].copy)), StoredShard(bottom, Computed(None))
    found = slicing.read_region(
        StoredTensor("int64", VALUES.shape, shards), replace(top, flat=(3, 20))
    )
    np.testing.assert_array_equal(found, np.arange(3, 20))
