"""Measures a chain of resumed runs against the uninterrupted one. It decides nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sameloss.common.assertions import within
from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check import repeatability
from sameloss.suite.check.differences import differing, relative_gap
from sameloss.suite.check.probe.log import PROBE
from sameloss.suite.check.recording import Recording, checkpoints, sort_of
from sameloss.suite.check.repeatability import NOISE_LIMIT, Bound
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume.causes import Divergence, first_divergence
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.rounding import drifted_extra, is_rounding
from sameloss.suite.check.resume.saved import Compared, compare_saves
from sameloss.suite.check.resume.written import LoneFile, lone_files
from sameloss.suite.check.verdict import Finding

# Rounding needs at least so many steps to grow to its bound. A gap that comes sooner has a cause.
GROWTH_STEPS = 10
# A key stands for a piece of state in memory that differs, although the training does not.
Fact = Finding | Divergence | Key | Compared | LoneFile


@dataclass
class Facts:
    """What was measured of the resumes. `found` ends at the first fact that stops measuring."""

    found: list[Fact] = field(default_factory=list)
    bound: Bound = field(default_factory=Bound)
    resumes: list[Comparison] = field(default_factory=list)
    saved: list[Compared] = field(default_factory=list)
    only_rounding: bool = False  # the state came back bit for bit, and later steps did not


def gather(
    request: Request, reference: Recording, twin: Recording, runs: Sequence[Recording]
) -> Facts:
    """Collect the facts on `runs`, which shared one folder. All but the first resumed."""
    if obstacle := repeatability.obstacle(reference, [twin, runs[0]], request.rtol):
        return Facts([obstacle])
    facts = Facts(bound=repeatability.measure(reference, [twin, runs[0]], request.rtol))
    coarse = repeatability.with_rounding(facts.bound, [reference, *runs])
    for index, run in enumerate(runs[1:], 1):
        chain, near = runs[: index + 1], coarse if request.resume_with else facts.bound
        if wrong_start := _wrong_start(request, reference, chain[-2], run, near.rtol):
            facts.found.append(wrong_start)
            return facts
        resume = Comparison(request, reference, twin, chain, facts.bound)
        if request.rtol is None and coarse is not facts.bound and _rounds(resume):
            resume = Comparison(request, reference, twin, chain, coarse)
            facts.bound, facts.only_rounding = coarse, resume.saw_start
        facts.resumes.append(resume)
        facts.found += _passed_over(chain[-2], run)
        if wrong := _divergence(resume, facts) or _wrong_end(reference, run, run is runs[-1]):
            facts.found.append(wrong)
            return facts
    facts.found += _too_little(facts.resumes)
    facts.found += filter(None, [repeatability.unseen_ranks([reference, *runs])])
    # A layout of other shapes may keep other counters, and use its generators differently.
    if facts.resumes[-1].has_tensors:
        facts.found += _in_memory(facts.resumes[-1])
        for resume in facts.resumes:
            facts.saved += compare_saves(resume)
            facts.found += [] if resume.is_restart else lone_files(resume)
        facts.found += [entry for entry in facts.saved if entry.differs]
    return facts


def _wrong_start(
    request: Request, reference: Recording, before: Recording, run: Recording, rtol: float
) -> Finding | None:
    stop, start = before.numbers[-1], reference.numbers[0]
    due = next((number for number in reference.numbers if number > stop), None)
    if not run.steps:
        name = "nothing_follows" if due is None else "no_step"
        return Finding(name, stop=stop, last=reference.numbers[-1])
    if (first := run.steps[0]).number > (stop if due is None else due):
        return Finding("skips_steps", stop=stop, first=first.number)
    if first.number > start:
        has_other_ranks = run.ranks != reference.ranks and not request.resume_with
        return Finding("other_ranks", reference=reference, run=run) if has_other_ranks else None
    alike = [s.number for s in reference.steps if within(first.loss, s.loss, rtol * abs(s.loss))]
    if alike and alike[0] != start:
        return Finding("counts_anew", first=first.number, alike=alike[0])
    if not alike and run.ranks == reference.ranks and run.channel == PROBE:
        return Finding("place_lost", first=first.number)
    if before.killed_at:
        return Finding("no_checkpoint_left")
    past_saves = (step + 2 for step in checkpoints(reference.saves) if step >= stop)
    later = next(past_saves, max(2 * stop, stop + 5))
    written = before.saves[-1].paths[0] if before.saves else "no checkpoint there"
    return Finding("starts_over", stop=stop, first=first.number, later=later, written=written)


def _wrong_end(reference: Recording, run: Recording, is_last: bool) -> Finding | None:
    wanted = [number for number in reference.numbers if number >= run.numbers[0]]
    if run.halted and not is_last:
        wanted = wanted[: len(run.steps)]
    if odd := set(run.numbers) ^ set(wanted):
        return Finding("step_missing" if min(odd) in wanted else "step_added", number=min(odd))
    return None


def _passed_over(before: Recording, run: Recording) -> Iterator[Finding]:
    done = max((number for number in before.numbers if number < run.numbers[0]), default=None)
    for used in (save for save in before.saves if save.step == done):
        sorts = set(map(sort_of, used.paths))
        newer = [
            s for s in before.saves if s.step > used.step and sorts <= {*map(sort_of, s.paths)}
        ]
        yield from (Finding("passed_over", used=used, newer=each) for each in newer[-1:])


def _rounds(resume: Comparison) -> bool:
    """Whether the run may differ from the uninterrupted one by rounding."""
    if not resume.saw_start:
        return resume.other_command or not resume.has_tensors
    if resume.surely_lost or not (first := first_divergence(resume)):
        return False
    # Noise has made the two runs differ before the resume, so its first step cannot tell.
    return is_rounding(resume, first.step.number) if resume.bound.is_exact else resume.other_command


def _divergence(resume: Comparison, facts: Facts) -> Finding | Divergence | None:
    first, rtol = first_divergence(resume), resume.bound.rtol
    if first and not first.keys and facts.only_rounding:
        so_far = [pair for pair in resume.pairs if pair[0].number < first.step.number]
        if len(so_far) >= GROWTH_STEPS and any(relative_gap(*p) > rtol / MULTIPLE for p in so_far):
            wider = max(NOISE_LIMIT, MULTIPLE * rtol)
            return Finding("rounding_grows", bound=rtol, last=so_far[-1][0].number, wider=wider)
    return first


def _too_little(resumes: list[Comparison]) -> Iterator[Finding]:
    for resume in resumes:
        run, kinds = resume.run, {key.kind for key in resume.run.steps[0].end}
        # A wrong update shows in the parameters at once, but in the loss only a step later.
        if len(run.steps) < 2 and not (resume.has_tensors and Kind.PARAMETERS in kinds):
            yield Finding("one_step", run=run)
        if not resume.has_tensors and (run.has_tensors or resume.reference.has_tensors):
            yield Finding("other_layout", run=run)
    if len({each.number for each in resumes}) < len(resumes):
        yield Finding("same_checkpoint")


def _in_memory(resume: Comparison) -> Iterator[Key]:
    """Yield what differs after the last step. State with no seed can tell only at the resume."""
    (step, right), (actual, expected) = resume.pairs[-1], resume.starts
    yield from differing(step.end, right.end)
    yield from [] if resume.bound.is_exact else drifted_extra(resume)
    still_drawn = resume.reference.drawn(resume.reference.numbers[1:])
    for key in filter(resume.is_unseeded, differing(actual, expected)):
        is_weight = key.role in (Role.PARAMETER, Role.BUFFER)
        if key in actual and key in expected and (is_weight or key in still_drawn):
            yield key
