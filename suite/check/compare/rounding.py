"""Tells rounding from lost state, once a run that resumed with identical state starts to differ.

A small gap in the loss proves little, since a small learning rate hides a wrong update. So the
first step that differs must also have the same gradients and weights, within rounding.
"""

import math
import statistics
from collections.abc import Sequence

from sameloss.common.recording.state import kind_of
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.compare.resumed import Resumed
from sameloss.suite.check.compare.tolerance import (
    NOISE_LIMIT,
    ROUNDING,
    coarsest_type,
    differing,
    relative_gap,
)
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.recording import Recording


def is_rounding(resumed: Resumed, number: int) -> bool:
    run, reference = resumed.run, resumed.reference
    step, right = run.step(number), reference.step(number)
    updated = (key for key in differing(step, right) if kind_of(key) in ("parameters", "optimizer"))
    if step.loss == right.loss and all(map(state_keys.may_be_a_cache, updated)):
        return False  # the training is the same, so nothing has been rounded
    ours, theirs = (each.samples(number, "parameters") for each in (run, reference))
    if not ours or len(ours) != len(theirs):
        return False
    # The median, since Adam turns the rounding of a gradient near zero into a whole step.
    weights = statistics.median(
        abs(a - b) / (abs(b) or 1) for a, b in zip(ours, theirs, strict=True)
    )
    gradients = sample_gap(*(each.samples(number, "gradients") for each in (run, reference)))
    # Autocast rounds the two passes coarsely, but the same command repeats those exactly.
    held = {name for entry in run.first.values() for name in entry.weight_types}
    epsilon, multiple = ROUNDING[next((name for name in ROUNDING if name in held), "float32")]
    loss_bound = gradient_bound = multiple * epsilon
    weight_bound = min(MULTIPLE, multiple) * epsilon
    if resumed.other_command:  # other kernels round in every layer, and keep half of the digits
        epsilon, multiple = ROUNDING[coarsest_type([run, reference])]
        loss_bound, gradient_bound = multiple * epsilon, math.sqrt(epsilon)
        weight_bound = max(weight_bound, min(MULTIPLE * gradients, gradient_bound))
    elif not resumed.same_first_loss and epsilon > ROUNDING["float32"][0]:
        return False  # in so few digits, a bound would let much through
    loss = relative_gap(step, right)
    return loss <= loss_bound and gradients <= gradient_bound and weights <= weight_bound


def drift_bound(run: Recording, reference: Recording, number: int) -> float:
    """How far state that follows the weights may be off, given how far rounding has moved those."""
    if number not in run.entries or number not in reference.entries:
        return NOISE_LIMIT
    gap = sample_gap(*(each.samples(number, "parameters") for each in (run, reference)))
    return max(NOISE_LIMIT, MULTIPLE * gap)


def sample_gap(actual: Sequence[float], expected: Sequence[float]) -> float:
    """The distance between two samples, over the size of the expected one."""
    if len(actual) != len(expected):
        return math.inf
    # Equal infinities, as in a mask or an overflow, have no gap.
    pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if str(a) != str(b)]
    distance = math.hypot(*(a - b for a, b in pairs))
    size = math.hypot(*filter(math.isfinite, expected))
    return distance and (distance / size if size and math.isfinite(distance) else math.inf)
