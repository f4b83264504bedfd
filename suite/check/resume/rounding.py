"""Tells rounding from lost state, once a run that resumed with identical state starts to differ.

A small gap in the loss proves little, since a small learning rate hides a wrong update. So the
first step that differs must also have the same gradients and weights, within rounding.
"""

import math
import statistics
from collections.abc import Sequence

from sameloss.common.referee.bounds import MULTIPLE
from sameloss.common.state.distances import relative_distance
from sameloss.common.state.dtypes import EPSILONS, HALVES
from sameloss.common.state.keys import Kind
from sameloss.suite.check.differences import differing, may_be_rebuilt, relative_gap
from sameloss.suite.check.probe.log import ALL_GRADIENTS, ALL_WEIGHTS
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.repeatability import MULTIPLES, NOISE_LIMIT, coarsest_type
from sameloss.suite.check.resume.comparison import Comparison


def is_rounding(resume: Comparison, number: int) -> bool:
    """Whether rounding explains all that differs in this step."""
    runs = resume.run, resume.reference
    step, right = (each.by_number[number] for each in runs)
    keys = differing(step.end, right.end)
    updated = (key for key in keys if key.kind in (Kind.PARAMETERS, Kind.OPTIMIZER))
    if step.loss == right.loss and all(map(may_be_rebuilt, updated)):
        return False  # the training is the same, so nothing has been rounded
    ours, theirs = (each.samples(number, ALL_WEIGHTS) for each in runs)
    if not ours or len(ours) != len(theirs):
        return False
    # The median, since Adam turns the rounding of a gradient near zero into a whole step.
    weights = statistics.median(
        abs(a - b) / (abs(b) or 1) for a, b in zip(ours, theirs, strict=True)
    )
    gradients = relative_distance(*(each.samples(number, ALL_GRADIENTS) for each in runs))
    # Autocast rounds the two passes coarsely, but the same command repeats those exactly.
    held = {name for entry in resume.run.first.values() for name in entry.weight_types}
    dtype = next((name for name in EPSILONS if name in held), "float32")
    loss_bound = gradient_bound = MULTIPLES[dtype] * EPSILONS[dtype]
    weight_bound = min(MULTIPLE, MULTIPLES[dtype]) * EPSILONS[dtype]
    if resume.other_command:  # other kernels round in every layer, and keep half of the digits
        dtype = coarsest_type(runs)
        loss_bound, gradient_bound = MULTIPLES[dtype] * EPSILONS[dtype], math.sqrt(EPSILONS[dtype])
        weight_bound = max(weight_bound, min(MULTIPLE * gradients, gradient_bound))
    elif not resume.same_first_loss and dtype in HALVES:
        return False  # in so few digits, a bound would let much through
    loss = relative_gap(step, right)
    return loss <= loss_bound and gradients <= gradient_bound and weights <= weight_bound


def drift_bound(run: Recording, reference: Recording, number: int) -> float:
    """Bound the state that follows the weights, given how far rounding has moved those."""
    if number not in run.entries or number not in reference.entries:
        return NOISE_LIMIT
    gap = relative_distance(*(each.samples(number, ALL_WEIGHTS) for each in (run, reference)))
    return max(NOISE_LIMIT, MULTIPLE * gap)


def has_drifted(samples: Sequence[Sequence[float]], bound: float) -> bool:
    """Whether a resumed run's sample is further from the uninterrupted one's than the bound, and
    than noise explains. The samples are of those two runs and of the repeated one."""
    actual, expected, repeated = samples
    noise = relative_distance(repeated, expected)
    return relative_distance(actual, expected) > max(bound, MULTIPLE * noise)
