"""Learns what differs anyway: between two resumes of one checkpoint, and between two fresh runs."""

import math
from dataclasses import dataclass
from itertools import takewhile

from sameloss.common.state.dtypes import EPSILONS
from sameloss.common.state.keys import Key, Kind
from sameloss.suite.check.differences import Pair, differing, is_training, paired, relative_gap
from sameloss.suite.check.repeatability import NOISE_LIMIT, rounding_of
from sameloss.suite.check.resume import samples
from sameloss.suite.check.resume.link import Link

ROUNDING_LIMIT = math.sqrt(max(EPSILONS.values()))  # no rounding moves a whole tensor by more


@dataclass(frozen=True)
class Noise:
    unsteady: frozenset[Key] = frozenset()  # what is left out of the steps after the resume
    is_noisy: bool = False  # whether two resumes round differently
    spread: float = 0.0  # of their losses
    last: float = math.inf  # the last step before they part by more than rounding
    random: Pair | None = None  # a step in which they do so at once, and were the same before
    other_batch: int | None = None  # the first step for which they have other batches
    # The run that saved was stopped for good, and the uninterrupted one does not repeat it.
    is_apart: bool = False


def measure(link: Link) -> Noise:
    """With no twin, the resume is taken to repeat itself."""
    fresh = paired(link.saver.steps, link.reference.steps)
    unsteady = {key for pair in fresh for key in _differing(pair)}
    if any(map(_trains_otherwise, fresh)):
        return Noise(frozenset(unsteady), is_apart=True)
    pairs = paired(link.twin.steps, link.run.steps) if link.twin else []
    limit = max(NOISE_LIMIT, rounding_of([link.reference, link.run]))
    onset = next(filter(_trains_otherwise, pairs), None)
    if onset and (relative_gap(*onset) > limit or _gradient_gap(link, onset) > ROUNDING_LIMIT):
        return Noise(frozenset(unsteady), random=onset)
    for index, pair in enumerate(pairs):
        # A batch may hold a time, or the output of a noisy encoder. Then it does from the start.
        unsteady |= {key for key in _differing(pair) if key.kind is not Kind.DATA or not index}
    near = list(takewhile(lambda pair: relative_gap(*pair) <= limit, pairs))
    batches = (p for p in pairs if any(key not in unsteady for key in _differing(p)))
    return Noise(
        frozenset(key for key in unsteady if not key.is_updated),
        onset is not None,
        max((relative_gap(*pair) for pair in near), default=0.0),
        near[-1][0].number if len(near) < len(pairs) else math.inf,
        other_batch=next((pair[0].number for pair in batches), None),
    )


def _gradient_gap(link: Link, pair: Pair) -> float:
    assert link.twin
    return samples.distances((link.twin, link.run), pair[0].number).gradients or 0.0


def _differing(pair: Pair) -> list[Key]:
    return differing(pair[0].end, pair[1].end)


def _trains_otherwise(pair: Pair) -> bool:
    updated = (key for key in _differing(pair) if key.is_updated)
    return pair[0].loss != pair[1].loss or any(map(is_training, updated))
