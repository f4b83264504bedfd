"""The referee, its bounds, and the public assertions. test_oracle.py pins it to Transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sameloss import (
    Data,
    Optimizer,
    Recipe,
    Referee,
    assert_close_losses,
    assert_matches_referee,
    assert_same_losses,
)
from sameloss.common.data import Sampler
from sameloss.common.referee.network import Network, NetworkTraining
from sameloss.suite.scenarios import precision, resize
from sameloss.suite.scenarios.patterns import REFEREED


@pytest.mark.parametrize("family", ["gpt", "bloom", "qwen2"])
def test_gradients_agree_with_finite_differences(family):
    recipe = REFEREED.with_model(family=family, queries_per_key=2)
    recipe = replace(recipe, data=Data(irregular=True))
    training, batch, random = (
        NetworkTraining(recipe, "fp64"),
        Sampler(recipe).next_batch(),
        np.random.RandomState(0),
    )
    weights = dict(training.weights)
    for name, gradient in training.step().gradients.items():
        step = 1e-6 * random.normal(size=gradient.shape)
        up, down = (
            Network(recipe.model, {**weights, name: weights[name] + sign * step}, "fp64").loss(
                batch
            )
            for sign in (1, -1)
        )
        assert (up - down) / 2 == pytest.approx(np.sum(gradient * step), rel=1e-5, abs=1e-14), name


def test_the_working_run_really_works_in_its_precision():
    exact, working = (NetworkTraining(REFEREED, each).step() for each in ("fp64", "fp32"))
    assert 1e-9 < abs(exact.loss - working.loss) < 1e-5
    assert 1e-5 < abs(exact.loss - NetworkTraining(REFEREED, "bf16").step().loss) < 1e-1


@pytest.mark.parametrize("layers", [2, 4])
def test_in_the_default_recipe_the_clip_bites_and_the_rate_moves_at_every_step(layers):
    training = NetworkTraining(REFEREED.with_model(layers=layers), "fp64")
    steps = [training.step() for _ in range(8)]
    assert all(step.clip_factor < 0.9 for step in steps)
    assert len({step.rate for step in steps}) == 8
    assert training.sampler.consumed > 2 * REFEREED.data.samples


@pytest.mark.parametrize("working", ["fp64", "fp16"])
def test_fp16_skips_its_first_step_and_no_other(working):
    training = NetworkTraining(precision.FP16.without_dropout(), working)
    assert [bool(training.step().gradients) for _ in range(5)] == [False, True, True, True, True]
    assert (training.slots["embed.weight"]["step"], training.scale) == (4, 2.0**9)


@pytest.mark.parametrize("changed", ["positions", "mask"])
def test_positions_and_masks_change_the_logits(changed):
    batch = Sampler(resize.RECIPE).held_out
    network = Network(resize.RECIPE.model, NetworkTraining(resize.RECIPE, "fp64").weights, "fp64")
    other = replace(batch, **{changed: getattr(batch, changed)[::-1]})
    assert np.abs(network.logits(batch) - network.logits(other)).max() > 0.01


def test_only_elements_without_a_true_gradient_get_a_wide_bound():
    referee = Referee(replace(REFEREED, optimizer=Optimizer(epsilon=1e-8)))
    bound = referee.state(5)["parameters/blocks.0.qkv.bias"].bound.reshape(4, 3, 8)
    queries, keys, values = (np.median(bound[:, kind]) for kind in range(3))
    assert keys > 100 * max(queries, values)


def test_the_bound_on_every_gradient_is_well_under_1e_4():
    for value, bound in Referee(REFEREED).truth(1).gradients.values():
        assert bound < 2.5e-5 * np.abs(value).max()


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([], []),
        ([1.0], [1.0, 2.0]),
        ([math.nan], [math.nan]),
        ([math.inf], [math.inf]),
        ([1.0, 2.0], [1.0, 12.1]),
    ],
)
def test_what_never_passes(actual, expected):
    with pytest.raises(AssertionError):
        assert_close_losses(actual, expected, 10.0)


@pytest.mark.parametrize("bound", [math.inf, math.nan, -1, [0.1]])
def test_a_bound_that_says_nothing_is_refused(bound):
    with pytest.raises(ValueError, match="bound"):
        assert_close_losses([1, 2], [1, 2], bound)


def test_one_bit_is_a_difference_and_the_message_shows_it():
    assert_same_losses(np.float32([4.5, 4.25]), iter([4.5, 4.25]))
    with pytest.raises(AssertionError, match=r"step 2: 4\.250000000000001, expected 4\.25 "):
        assert_same_losses([4.5, math.nextafter(4.25, 5)], [4.5, 4.25])


def test_the_referee_takes_rounding_but_not_another_recipe():
    def losses(recipe):
        training = NetworkTraining(recipe, "fp32")
        return [training.step().loss for _ in range(4)]

    assert_matches_referee(losses(REFEREED), REFEREED)
    with pytest.raises(AssertionError, match="step 2"):
        assert_matches_referee(
            losses(replace(REFEREED, optimizer=Optimizer(weight_decay=0))), REFEREED
        )
    with pytest.raises(AssertionError):
        assert_matches_referee([], REFEREED)
    with pytest.raises(ValueError, match="dropout"):
        assert_matches_referee([1.0], Recipe())


def test_the_bound_on_a_bf16_loss_does_not_hang_on_the_luck_of_one_seed():
    recipe = precision.BF16.without_dropout()
    bounds = [Referee(replace(recipe, seed=seed)).loss_bounds(1)[0] for seed in range(12)]
    assert max(bounds) < 4 * min(bounds)
