"""The model of state that all tools share."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from sharded import tensor, tiling

from sameloss.common.state.distances import distance, relative_distance
from sameloss.common.state.dtypes import EPSILONS, is_exact, recast
from sameloss.common.state.regions import Region, covers
from sameloss.common.state.sketches import sketch
from sameloss.common.state.slots import NO_COUNT, powers_after, steps_of
from sameloss.common.state.wrappers import plain_name

SHAPES = [(), (1,), (37,), (40_001,), (7, 5), (301, 203), (31, 17, 67)]


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_sketches_add_up_over_any_shards(dtype):
    random = np.random.default_rng(1)
    for shape in 3 * SHAPES:
        values = tensor(shape, dtype, random)
        total = sum(sketch(region.cut(values), region) for region in tiling(shape, random))
        np.testing.assert_allclose(total, sketch(values), atol=1e-8)


def test_shards_that_change_places_change_the_sketch():
    values = np.random.default_rng(2).random((200, 100), np.float32)
    for axis in (0, 1):
        one, other = (Region.all_of(values.shape).chunk(axis, index, 2) for index in (0, 1))
        swapped = [(one.cut(values), other), (other.cut(values), one)]
        assert distance(sum(sketch(*each) for each in swapped), sketch(values)) > 1


def test_only_a_tiling_covers():
    random = np.random.default_rng(3)
    for shape in 10 * [(7, 5), (4, 3, 6)]:
        regions = [each for each in tiling(shape, random) if each.size]
        assert covers(regions)
        first, *rest = regions
        assert not covers([replace(first, offset=(first.offset[0] + 1, *first.offset[1:])), *rest])


def test_bfloat16_is_rounded_as_ml_dtypes_does():
    bits = np.random.default_rng(4).integers(0, 2**32, 10_000, np.uint32)
    ties = bits & np.uint32(0xFFFF_0000) | np.uint32(0x8000)
    values = np.concatenate([bits, ties, np.uint32([0x7F80_0001, 0xFFFF_FFFF])]).view(np.float32)
    rounded = recast(recast(values, "float32", "bfloat16"), "bfloat16", "float32")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(rounded, values.astype(ml_dtypes.bfloat16).astype("f4"))
    assert is_exact(rounded, "float32", "bfloat16")
    assert not is_exact(np.array(1.007, np.float32), "float32", "bfloat16")
    assert {name: float(ml_dtypes.finfo(name).eps) for name in EPSILONS} == EPSILONS


@pytest.mark.parametrize(
    ("ours", "theirs", "gap"),
    [
        ([math.nan, math.inf, 4.0], [math.nan, math.inf, 1.0], 3),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([math.inf, 1.0], [-math.inf, 1.0], math.inf),
    ],
)
def test_distances_have_one_rule_for_what_is_no_number(ours, theirs, gap):
    assert distance(np.array(ours), np.array(theirs)) == relative_distance(ours, theirs) == gap


def test_paddles_step_count_comes_back_until_its_powers_underflow():
    betas = (0.9, 0.95)
    for steps in (0, 1, 7, 1500):
        assert steps_of(powers_after(steps, betas), betas) == steps
    underflown = powers_after(5000, betas)
    assert powers_after(steps_of(underflown, betas), betas) == underflown
    assert steps_of(powers_after(7, (0.8, 0.95)), betas) == NO_COUNT


def test_a_name_loses_its_wrappers_and_keeps_the_users_own_parts():
    wrapped = "_orig_mod.module._fsdp_wrapped_module.blocks.0._checkpoint_wrapped_module"
    assert plain_name(wrapped, "weight") == "blocks.0.weight"
    assert plain_name("_layers") == ""
    assert plain_name("head.module", "weight") == "head.module.weight"
