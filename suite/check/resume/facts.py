"""Measures one resumed run against the run that saved. It decides nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sameloss.common.assertions import within
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check import repeatability
from sameloss.suite.check.differences import differing, relative_gap
from sameloss.suite.check.probe.log import PROBE
from sameloss.suite.check.recording import Recording, checkpoints, sort_of
from sameloss.suite.check.repeatability import NOISE_LIMIT, rounding_of
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume.bounding import compare
from sameloss.suite.check.resume.causes import Divergence, first_divergence
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.link import Link
from sameloss.suite.check.resume.rounding import drifted_extra, is_rounding
from sameloss.suite.check.resume.saved import Compared, compare_saves
from sameloss.suite.check.resume.written import LoneFile, lone_files
from sameloss.suite.check.verdict import Finding

# A key stands for a piece of state in memory that differs, although the training does not.
Fact = Finding | Divergence | Key | Compared | LoneFile


@dataclass
class Facts:
    """What was measured of a resume. `found` ends at the first fact that stops measuring."""

    found: list[Fact] = field(default_factory=list)
    resume: Comparison | None = None
    saved: list[Compared] = field(default_factory=list)

    def has(self, *names: str) -> bool:
        return any(isinstance(each, Finding) and each.name in names for each in self.found)

    @property
    def may_be_noise(self) -> bool:
        """Whether a second resume of the same checkpoint could change the verdict."""
        if self.resume is None:
            return self.has("place_lost")
        if self.resume.noise.is_apart:
            return False
        # A batch that changes no loss may hold something that differs anyway, such as a time.
        is_the_same = self.resume.same_first_loss and not self.resume.other_command
        return all(key.kind is Kind.DATA and is_the_same for key in self.resume.surely_lost)


def gather(request: Request, link: Link) -> Facts:
    """Collect the facts on a resume."""
    if wrong_start := _wrong_start(link):
        return Facts([wrong_start])
    resume = compare(request, link)
    facts = Facts([*_passed_over(link.earlier[-1], link.run)], resume)
    if wrong := _divergence(request, resume) or _wrong_end(link):
        facts.found.append(wrong)
        return facts
    facts.found += _too_little(resume)
    facts.found += filter(None, [repeatability.unseen_ranks([link.reference, link.run])])
    if resume.lines_up or resume.matching:
        facts.found += _in_memory(resume)
        facts.saved += compare_saves(resume)
        facts.found += [entry for entry in facts.saved if entry.differs]
    if resume.lines_up and not (resume.is_restart or resume.noise.is_apart):
        facts.found += lone_files(resume, link.first)
    return facts


def _wrong_start(link: Link) -> Finding | None:
    origin, reference, (*_, before), run, *_ = link
    stop, start = before.numbers[-1], origin.numbers[0]
    due = next((number for number in reference.numbers if number > stop), None)
    if not run.steps:
        name = "nothing_follows" if due is None else "no_step"
        return Finding(name, stop=stop, last=reference.numbers[-1])
    if (first := run.steps[0]).number > (stop if due is None else due):
        return Finding("skips_steps", stop=stop, first=first.number)
    if first.number > start:
        has_other_ranks = run.ranks != reference.ranks and not link.other_command
        return Finding("other_ranks", reference=reference, run=run) if has_other_ranks else None
    rtol = rounding_of([origin, run]) if link.other_command else 0.0
    alike = [s.number for s in origin.steps if within(first.loss, s.loss, rtol * abs(s.loss))]
    if alike and alike[0] != start and run.channel == PROBE:
        return Finding("counts_anew", first=first.number, alike=alike[0])
    # With no seed, each start has another first loss. With noise, each has nearly the same.
    others = (each.steps[0] for each in (origin, link.twin) if each and each.steps)
    is_fresh, *is_repeated = (relative_gap(first, other) <= NOISE_LIMIT for other in others)
    has_loaded = not (alike or is_fresh) and all(is_repeated)
    if has_loaded and run.ranks == origin.ranks and run.channel == PROBE:
        return Finding("place_lost", first=first.number)
    if before.killed_at:
        return Finding("no_checkpoint_left")
    if before.saves:
        return Finding("starts_over", first=first.number, save=before.saves[-1])
    past_saves = (step + 1 for step in checkpoints(reference.saves) if step >= stop)
    later = next((f", such as --stop-at {each}" for each in past_saves), "")
    return Finding("stop_too_early", stop=stop, later=later)


def _wrong_end(link: Link) -> Finding | None:
    run = link.run
    wanted = [number for number in link.reference.numbers if number >= run.numbers[0]]
    if run.halted:  # it may have been stopped sooner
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


def _divergence(request: Request, resume: Comparison) -> Finding | Divergence | None:
    """Find the first step that differs, or what keeps it from saying anything."""
    first, noise, number = first_divergence(resume), resume.noise, resume.number
    if resume.surely_lost:
        return first
    gaps = resume.distances(number)
    is_measured = resume.matching and request.rtol is None and gaps != (None, None, None)
    if is_measured and not is_rounding(resume, number):
        if resume.draws(number):
            return Finding("other_masks", number=number)
        if not (first and first.step.number == number and first.causes()[0].kind):
            return Finding("other_training", number=number, gaps=gaps)
    if first and noise.random and not first.causes()[0].kind:
        return Finding("unseen_draws", step=noise.random[0], right=noise.random[1])
    if first and noise.is_noisy and first.step.number == noise.other_batch:
        return Finding("batches_vary", number=noise.other_batch)
    return first


def _too_little(resume: Comparison) -> Iterator[Finding]:
    run, matching = resume.run, resume.matching
    if resume.noise.is_apart and not resume.saw_start:
        yield Finding("nothing_compared")
    # A wrong update shows in the parameters at once, but in the loss only a step later.
    has_update = any(key.role is Role.PARAMETER for key in resume.final[0].end)
    if len(run.steps) < 2 and not has_update:
        yield Finding("one_step", run=run)
    if not (resume.lines_up or matching) and (run.has_tensors or resume.reference.has_tensors):
        yield Finding("other_layout", run=run)
    elif not resume.saw_start and not resume.bound.is_exact:
        has_weights = any(key.is_updated for key in run.steps[0].end)
        yield from [Finding("start_unseen", number=resume.number)] if has_weights else []
    if matching and matching.other_type:
        yield Finding("other_type", keys=matching.other_type)
    saved = resume.reference.by_number.get(resume.number)
    if matching and saved and (own := [k for k in saved.start if k.kind is Kind.GRADIENTS]):
        yield Finding("per_rank", keys=own)
    if unknown := [] if resume.is_restart else resume.unknown:
        yield Finding("never_shown", keys=unknown, number=resume.number)


def _in_memory(resume: Comparison) -> Iterator[Key]:
    """Yield what differs after the last step, and what was lost and is not compared there."""
    step, right = resume.final
    keys = [key for key in resume.lost if key not in step.end or not resume.lines_up]
    keys += differing(step.end, right.end) if resume.lines_up else []
    # Every process has the global generators. One that it never touches is no part of the trainer.
    # Nor is one with no seed, if only the set-up of a library has drawn from it.
    later = resume.reference.drawn(resume.reference.numbers[1:])
    touched = later | ((resume.changing | resume.drawn) - resume.noise.unsteady)
    yield from (key for key in keys if key.role is not Role.GLOBAL_GENERATOR or key in touched)
    if not resume.noise.is_apart and (resume.twin or not resume.bound.is_exact):
        yield from drifted_extra(resume)
