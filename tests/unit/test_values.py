"""Layouts, recipes, phases and data."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sameloss import (
    Data,
    Identical,
    Layout,
    Load,
    MatchesReferee,
    Model,
    Phase,
    Recipe,
    Save,
    Scenario,
    Train,
)
from sameloss.common.data import Sampler
from sameloss.common.errors import UsageError
from sameloss.common.spec.layout import split_layers
from sameloss.common.spec.sizing import fit

layouts = st.builds(Layout, st.integers(1, 12), st.integers(1, 6), st.integers(1, 12))
small = st.integers(1, 3)
layouts_with_every_axis = st.builds(
    lambda tp, pp, edp, ep, cp, sp: Layout(tp, pp, edp * ep, ep=ep, cp=cp, sp=sp and tp > 1),
    *(small, small, small, small, small, st.booleans()),
)


@pytest.mark.parametrize(
    "text",
    [
        *("", "2_2", "2x2x1", "0_1_1", "-1_1_1", "1_1_1_1", "99_99_99"),
        *("1_1_2_ep", "1_1_2_ep0", "1_1_4_ep2_ep2", "2_1_1_sp2", "1_1_2_ep4", "1_1_1_sp"),
    ],
)
def test_nonsense_is_no_layout(text):
    with pytest.raises(UsageError, match="layout"):
        Layout.parse(text)


def test_the_further_axes_may_come_in_any_order_and_case():
    assert str(Layout.parse("2_1_4_SP_cp3_Ep2")) == "2_1_4_ep2_cp3_sp"
    assert Layout.parse("2_1_4_ep2_cp3_sp").world == 24


@given(layouts | layouts_with_every_axis)
def test_every_rank_has_a_place_of_its_own(layout):
    assert Layout.parse(str(layout)) == layout
    ranks = list(range(layout.world))
    assert [layout.rank_at(layout.coordinates(rank)) for rank in ranks] == ranks


@given(layouts | layouts_with_every_axis, layouts | layouts_with_every_axis)
def test_a_recipe_can_be_fitted_to_any_two_layouts(first, second):
    recipe = fit(Recipe(Model("moe")), first, second)
    assert all(Phase(layout, recipe, [Train(1)]).trains for layout in (first, second))
    assert fit(recipe, first, second) == recipe


@given(st.integers(1, 8), st.integers(0, 20))
def test_no_layer_is_lost_between_stages(parts, more):
    split = split_layers(parts + more, parts)
    assert [layer for part in split for layer in part] == list(range(parts + more))
    assert max(map(len, split)) - min(map(len, split)) <= 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Phase(Layout(tp=3), Recipe(), [Train(1)]), "does not divide 4 key heads"),
        (lambda: Phase(Layout(pp=5), Recipe(), [Train(1)]), "4 layers cannot fill 5 stages"),
        (lambda: Phase(Layout(dp=3), Recipe(), [Train(1)]), "batch of 8"),
        (lambda: Phase(Layout(), Recipe(), [Train]), "is no action"),
        (lambda: Phase(Layout(), Recipe(), [Train(5000)]), "limit of 1000"),
        (lambda: Phase("1_1_2_ep2", Recipe(), [Train(1)]), "gpt has no experts"),
        (lambda: Phase("1_1_8_ep8", Recipe(Model("moe")), [Train(1)]), "4 experts do not split"),
        (lambda: Phase("1_1_1_cp3", Recipe(), [Train(1)]), "length of 8 does not split into 6"),
        (lambda: Phase("1_2_1", Recipe(trained=["blocks.0.*"]), [Train(1)]), "each block needs"),
        (lambda: Recipe(trained=["*.lora_*"]), "no parameter's name matches"),
        (lambda: Recipe(average=1), "average"),
        (lambda: Model("moe", experts=2), "more than 2 experts"),
        (lambda: Model(hidden=30), "do not divide"),
        (lambda: Train(0), "from 1 up"),
        (lambda: Save("../elsewhere"), "no plain file name"),
        (lambda: Scenario("empty", []), "no check"),
        (lambda: Scenario("a", [MatchesReferee(Phase(Layout(), Recipe(), [Train(1)]))]), "dropout"),
    ],
)
def test_the_impossible_is_refused_with_its_reason(make, reason):
    with pytest.raises(UsageError, match=reason):
        make()


def test_a_recipe_survives_its_dictionary():
    assert Recipe.from_dict(asdict(Recipe(seed=3))) == Recipe(seed=3)


def test_binding_reaches_every_life():
    first = Phase("1_2_1", Recipe(), [Train(1), Save(), Train(1)])
    scenario = Scenario(
        "a", [Identical(Phase("1_2_1", Recipe(), [Load(), Train(1)], first), first)]
    )
    phases = scenario.bound("paddle", seed=7).phases
    assert [(phase.framework, phase.recipe.seed) for phase in phases] == [("paddle", 7)] * 2


def test_each_epoch_has_every_sample_in_a_new_order():
    sampler = Sampler(replace(Recipe(), data=Data(samples=20, batch=8)))
    stream = np.concatenate([sampler.next_batch().ids for _ in range(5)]).tolist()
    assert sorted(stream[:20]) == sorted(stream[20:]) == list(range(20))
    assert stream[:20] != stream[20:]


@given(st.integers(0, 9), st.sampled_from([1, 2, 4, 8]))
def test_a_batch_depends_on_its_position_alone(step, replicas):
    walked, sought = Sampler(Recipe()), Sampler(Recipe())
    for _ in range(step):
        walked.next_batch()
    sought.seek(walked.consumed)
    batch = sought.next_batch()
    shares = [batch.share(index, replicas).tokens for index in range(replicas)]
    np.testing.assert_array_equal(np.concatenate(shares), walked.next_batch().tokens)
