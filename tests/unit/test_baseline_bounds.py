"""The bound that a baseline keeps for an update of Adam's."""

import numpy as np
import pytest

from sameloss.common.state.distances import distance, size
from sameloss.suite.check.against.bounds import Rounding
from sameloss.suite.check.baseline.measuring import Bounds
from sameloss.suite.check.probe.trace import Tensor, Trace

RATE, ROUNDING, COARSE = 0.01, 1e-7, 1e-4
GRADIENT, NOISE = np.random.RandomState(0).randn(2, 400)


def step(gradient, rate=RATE):
    """Adam's first step moves each weight by the learning rate."""
    return Trace(
        tensors={"w": Tensor([400], "float32", "", "w", False, True, "w")},
        before={"w": np.ones(400)},
        gradients={"w": gradient},
        rules={"w": {"learning rate": RATE, "epsilon": 1e-12}},
        after={"w": 1 - rate * np.sign(gradient)},
    )


def bound(gradient, directions=(1, -1), dtype="float32"):
    coarse = [step(gradient + each * COARSE * NOISE) for each in directions]
    return Bounds(step(gradient), step(gradient), coarse, Rounding(dtype)).after("w")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_gradient_near_zero_may_flip(sign):
    gradient = np.concatenate([[sign * np.sign(NOISE[0]) * ROUNDING / 2], GRADIENT[1:]])
    flipped = gradient - sign * np.sign(NOISE[0]) * ROUNDING
    gap = distance(step(gradient).after["w"], step(flipped).after["w"])
    assert bound(gradient, [sign]) < gap < bound(gradient)


def test_with_no_gradient_near_zero_a_small_change_of_the_update_shows():
    ours, theirs = (step(GRADIENT, rate).after["w"] for rate in (RATE, 1.002 * RATE))
    assert distance(ours, theirs) > bound(GRADIENT) > 0


def test_in_16_bits_some_flips_are_allowed_although_no_run_had_one():
    update = size(step(GRADIENT).after["w"] - 1)
    assert 2 * RATE < bound(GRADIENT, dtype="bfloat16") < update / 2
