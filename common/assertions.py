"""Loss-equality assertions for anyone's unittest.

NaN, an infinity, an empty history and different lengths never pass.
"""

import math
from collections.abc import Iterable
from numbers import Real
from typing import SupportsFloat

from sameloss.common.errors import require
from sameloss.common.spec.recipe import Recipe


def within(actual: float, expected: float, bound: float) -> bool:
    return math.isfinite(actual) and math.isfinite(expected) and abs(actual - expected) <= bound


def describe_gap(actual: float, expected: float, bound: float) -> str:
    """Describe both values, with enough digits to tell them apart, and the allowed gap."""
    digits = next((n for n in range(7, 17) if f"{actual:.{n}g}" != f"{expected:.{n}g}"), 17)
    allowed = f"gap {abs(actual - expected):.2g}, bound {bound:.2g}"
    rule = allowed if bound else "must be identical"
    return f"{actual:.{digits}g}, expected {expected:.{digits}g} ({rule})"


def assert_same_losses(actual: Iterable[SupportsFloat], expected: Iterable[SupportsFloat]) -> None:
    """Assert that the two sequences of losses are identical, bit for bit."""
    assert_close_losses(actual, expected, 0.0)


def assert_close_losses(
    actual: Iterable[SupportsFloat],
    expected: Iterable[SupportsFloat],
    bound: float | Iterable[float],
) -> None:
    """Assert that the losses agree within an absolute `bound`: one number, or one per step."""
    got, wanted = [float(loss) for loss in actual], [float(loss) for loss in expected]
    if not got or len(got) != len(wanted):
        raise AssertionError(f"{len(got)} losses against {len(wanted)}: need as many, and some")
    bounds = list(bound) if isinstance(bound, Iterable) else [bound] * len(got)
    require(len(bounds) == len(got), f"{len(bounds)} bounds for {len(got)} losses")
    require(
        all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in bounds),
        "a bound must be a finite number from 0 up",
    )
    for step, values in enumerate(zip(got, wanted, bounds, strict=True), 1):
        if not within(*values):
            raise AssertionError(f"The losses part at step {step}: {describe_gap(*values)}.")


def assert_matches_referee(losses: Iterable[SupportsFloat], recipe: Recipe) -> None:
    """Assert that the losses from step 1 on match the float64 referee, within its bounds."""
    # Imported late: ranks use this module, and their interpreter need not have autograd.
    from sameloss.common.referee.bounds import referee_for

    got, referee = list(losses), referee_for(recipe)
    assert_close_losses(got, referee.losses(len(got)), referee.loss_bounds(len(got)))
