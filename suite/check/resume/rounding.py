"""Tells rounding from lost state, once a run that resumed with identical state starts to differ.

A small gap in the loss proves little, since a small learning rate hides a wrong update. So the
first step that differs must also have the same gradients and weights, within rounding.
"""

import math
import statistics
from collections.abc import Iterator, Sequence

from sameloss.common.state.distances import MULTIPLE, relative_distance
from sameloss.common.state.dtypes import EPSILONS, HALVES
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import differing, may_be_rebuilt, relative_gap
from sameloss.suite.check.probe.log import ALL_GRADIENTS, ALL_WEIGHTS
from sameloss.suite.check.recording import Entries, Form, Saved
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


def drifted(resume: Comparison, number: int, sides: Sequence[Entries]) -> Iterator[str]:
    """Name the floats that have moved further by this step than rounding and noise explain.

    The sides are those of the resumed, the uninterrupted and the repeated run. Tensors count in
    groups, such as all of `shadow`, since a bias near zero has no scale."""
    runs, right, bound = (resume.run, resume.reference), sides[1], NOISE_LIMIT
    if number in resume.run.entries and number in resume.reference.entries:
        weights = relative_distance(*(each.samples(number, ALL_WEIGHTS) for each in runs))
        bound = max(bound, MULTIPLE * weights)  # such state follows the weights
    groups: dict[tuple[Form, str], list[str]] = {}
    for name, (form, *_) in sorted(right.items()):
        group = name.partition(".")[0] if form is Form.TENSOR else name
        groups.setdefault((form, group), []).append(name)
    for (form, _), names in groups.items():
        actual, expected, repeated = (
            [x for name in names if name in side for x in side[name].sample] for side in sides
        )
        gap, noise = relative_distance(actual, expected), relative_distance(repeated, expected)
        is_steady = form is Form.TENSOR or (form is Form.VALUE and noise <= bound)
        if is_steady and gap > max(bound, MULTIPLE * noise, *(right[n].epsilon for n in names)):
            yield from names


def drifted_extra(resume: Comparison) -> list[Key]:
    """List the groups of the probe's `extra` that have drifted after the first step."""
    number, entries = resume.number, resume.reference.entries[resume.number].values()
    keys = {key for entry in entries for key in entry.samples.keys() & entry.after.keys()}
    sides = [
        {key.name: Saved(Form.TENSOR, "", sample=tuple(run.samples(number, key))) for key in keys}
        for run in (resume.run, resume.reference, resume.twin)
    ]
    groups = {name.partition(".")[0] for name in drifted(resume, number, sides)}
    return [Key(Role.EXTRA, group) for group in sorted(groups)]
