"""Tells rounding from lost state, once a run that resumed with identical state starts to differ.

A small gap in the loss proves little, since a small learning rate hides a wrong update. So the
first step that differs must also have the same gradients and weights, within rounding.
"""

import math
from collections.abc import Iterator, Sequence

from sameloss.common.state.distances import MULTIPLE, relative_distance
from sameloss.common.state.dtypes import EPSILONS, HALVES
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.differences import differing, may_be_rebuilt, relative_gap
from sameloss.suite.check.recording import Entries, Form, Recording, Saved
from sameloss.suite.check.repeatability import MULTIPLES, NOISE_LIMIT, coarsest_type
from sameloss.suite.check.resume import samples
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.noise import ROUNDING_LIMIT


def is_rounding(resume: Comparison, number: int) -> bool:
    """Whether rounding and noise explain all that differs in this step."""
    runs = resume.run, resume.reference
    step, right = next(pair for pair in resume.pairs if pair[0].number == number)
    keys = differing(step.end, right.end)
    updated = (key for key in keys if key.kind in (Kind.PARAMETERS, Kind.OPTIMIZER))
    if resume.lines_up and step.loss == right.loss and all(map(may_be_rebuilt, updated)):
        return False  # the training is the same, so nothing has been rounded
    gaps, noise = resume.distances(number), twins_apart(resume, number)
    if gaps.gradients is None and gaps.median is None:
        return False
    # Autocast rounds the two passes coarsely, but the same kernels repeat those exactly.
    held = {name for each in runs for entry in each.first.values() for name in entry.weight_types}
    dtype = next((name for name in EPSILONS if name in held), "float32")
    loss_bound = gradient_bound = MULTIPLES[dtype] * EPSILONS[dtype]
    weight_bound = min(MULTIPLE, MULTIPLES[dtype]) * EPSILONS[dtype]
    if _has_other_kernels(resume):  # they round in every layer, and keep half of the digits
        dtype = coarsest_type(runs)
        loss_bound = max(MULTIPLES[dtype] * EPSILONS[dtype], MULTIPLE * resume.noise.spread)
        gradient_bound = max(math.sqrt(EPSILONS[dtype]), MULTIPLE * (noise.gradients or 0))
        following = gradient_bound if gaps.gradients is None else MULTIPLE * gaps.gradients
        weight_bound = max(
            weight_bound, min(following, gradient_bound), MULTIPLE * (noise.median or 0)
        )
    elif not resume.same_first_loss and dtype in HALVES:
        return False  # in so few digits, a bound would let much through
    # Another layout may spread its loss in its own way. Its gradients show whether that is right.
    has_its_loss = resume.other_command and gaps.gradients is not None
    return (
        (has_its_loss or relative_gap(step, right) <= loss_bound)
        and (gaps.gradients or 0) <= gradient_bound
        # The median, since Adam turns the rounding of a gradient near zero into a whole step.
        and (gaps.median or 0) <= weight_bound
    )


def twins_apart(resume: Comparison, number: int) -> samples.Distances:
    """Measure what noise alone does in this step."""
    if resume.twin is None:
        return samples.Distances(None, None, None)
    return samples.distances((resume.twin, resume.run), number)


def drifted(resume: Comparison, number: int, sides: Sequence[Entries]) -> Iterator[str]:
    """Name the floats that have moved further by this step than rounding and noise explain.

    The sides are those of the resumed run, of its reference and of its twin. Tensors count in
    groups, such as all of `shadow`, since a bias near zero has no scale."""
    right = sides[1]
    # Such state follows the weights. A run's last step has none after it.
    weights = (resume.distances(each).weights or 0 for each in (number - 1, number))
    bound = max(NOISE_LIMIT, *(MULTIPLE * each for each in weights))
    groups: dict[tuple[Form, str], list[str]] = {}
    for name, (form, *_) in sorted(right.items()):
        group = name.partition(".")[0] if form is Form.TENSOR else name
        groups.setdefault((form, group), []).append(name)
    for (form, _), names in groups.items():
        actual, expected, repeated = (
            [x for name in names if name in side for x in side[name].sample] for side in sides
        )
        gap, noise = relative_distance(actual, expected), relative_distance(repeated, actual)
        is_steady = form is Form.TENSOR or (form is Form.VALUE and noise <= bound)
        # A tensor that is wholly another in each resume is made anew, from no seed.
        noise = 0.0 if noise > ROUNDING_LIMIT and len(actual) > 1 else noise
        if is_steady and gap > max(bound, MULTIPLE * noise, *(right[n].epsilon for n in names)):
            yield from names


def drifted_extra(resume: Comparison) -> list[Key]:
    """List the groups of the probe's `extra` that have drifted after the first step."""
    number = resume.number

    def extra(run: Recording) -> Entries:
        values: dict[str, list[float]] = {}
        for entry in run.entries.get(number, {}).values():
            for key in sorted(entry.sampled.keys() & entry.after.keys()):
                values.setdefault(key.name, []).extend(entry.sampled[key].values())
        extras = {key.name for key in run.by_number[number].end if key.role is Role.EXTRA}
        return {n: Saved(Form.TENSOR, "", sample=tuple(values[n])) for n in extras & values.keys()}

    sides = [extra(run) for run in (resume.run, resume.reference, resume.twin or resume.run)]
    if not resume.lines_up:  # each rank may have a share, or a copy
        sides[1] = {
            n: e for n, e in sides[1].items() if len(e.sample) == len(sides[0].get(n, e).sample)
        }
    groups = {name.partition(".")[0] for name in drifted(resume, number, sides)}
    return [Key(Role.EXTRA, group) for group in sorted(groups)]


def _has_other_kernels(resume: Comparison) -> bool:
    is_tuned = any(entry.tunes_kernels for entry in resume.run.first.values())
    return resume.other_command or resume.noise.is_noisy or is_tuned
