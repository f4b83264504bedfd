"""Chooses how closely the steps after a resume must follow those of the run that saved."""

import math
from dataclasses import replace

from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.dtypes import EPSILONS
from sameloss.suite.check.differences import relative_gap
from sameloss.suite.check.repeatability import Bound, with_rounding
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume.causes import first_divergence
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.link import Link
from sameloss.suite.check.resume.noise import measure
from sameloss.suite.check.resume.rounding import is_rounding, twins_apart
from sameloss.suite.check.verdict import Finding

# Rounding needs at least so many steps to grow to its bound. A gap that comes sooner has a cause.
GROWTH_STEPS = 10


def compare(request: Request, link: Link) -> Comparison:
    """Compare the runs bit for bit, unless rounding or noise explains what differs."""
    noise = measure(link)
    exact = Bound(unsteady=noise.unsteady)

    def within(bound: Bound) -> Comparison:
        return Comparison(request, link, noise, bound)

    if noise.is_apart:
        return within(replace(exact, is_exact=False, origin=Finding("apart"), last=-math.inf))
    if (rtol := request.rtol) is not None:
        is_exact = not rtol and not noise.is_noisy
        bound = Bound(rtol, is_exact, Finding("given_bound", bound=rtol), noise.unsteady)
    elif (resume := within(exact)).lines_up and not _rounds(resume):
        return resume
    else:
        bound = _loose(resume)
    resume = within(bound)
    if resume.saw_start and not resume.surely_lost and (cut := _outgrown(resume, rtol is None)):
        return within(replace(bound, last=cut.values["last"], ending=cut))
    return resume


def _rounds(resume: Comparison) -> bool:
    """Whether a run whose ranks line up may differ from its reference by rounding."""
    if resume.surely_lost or not (first := first_divergence(resume)):
        return False
    if not resume.saw_start:
        return resume.other_command or resume.noise.is_noisy
    return is_rounding(resume, first.step.number)


def _loose(resume: Comparison) -> Bound:
    noise = resume.noise
    bound = with_rounding(resume.bound, [resume.reference, resume.run])
    if not noise.is_noisy:
        return bound
    # If no start was seen, the losses are all the evidence, and get no more room than they need.
    is_evidence = not (resume.saw_start or resume.other_command)
    floor = MULTIPLE * EPSILONS["float32"] if is_evidence else bound.rtol
    rtol = max(floor, MULTIPLE * noise.spread)
    origin = Finding("resume_noise", bound=rtol, spread=noise.spread)
    ending = Finding("noise_grows", last=noise.last) if noise.last < math.inf else None
    return replace(bound, rtol=rtol, origin=origin, last=noise.last, ending=ending)


def _outgrown(resume: Comparison, may_grow: bool) -> Finding | None:
    """Find the last step whose loss can be compared, if a later one differs for no fault."""
    first = first_divergence(resume)
    if not first or first.keys:
        return None
    number, rtol = first.step.number, resume.bound.rtol
    if number == resume.number:
        is_right = resume.other_command and is_rounding(resume, number)
        return Finding("other_losses", last=number - 1) if is_right else None
    if not may_grow:
        return None
    so_far = [pair for pair in resume.pairs if pair[0].number < number]
    last = so_far[-1][0].number
    if resume.noise.is_noisy:  # two losses may be near by chance, and many gradients are not
        noise = max(twins_apart(resume, n).gradients or 0 for n in range(resume.number, number + 1))
        if (gap := resume.distances(number).gradients) is not None and gap <= MULTIPLE * noise:
            return Finding("noise_grows", last=last)
    if len(so_far) >= GROWTH_STEPS and any(relative_gap(*p) > rtol / MULTIPLE for p in so_far):
        return Finding("rounding_grows", last=last)
    return None
