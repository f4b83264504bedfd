"""Measures a chain of resumed runs against the uninterrupted one. It decides nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sameloss.common.assertions import within
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check import repeatability
from sameloss.suite.check.differences import differing, is_training, relative_gap
from sameloss.suite.check.probe.log import PROBE
from sameloss.suite.check.recording import Recording, sort_of
from sameloss.suite.check.repeatability import Bound, Pair
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume.causes import Divergence
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.rounding import drift_bound, has_drifted, is_rounding
from sameloss.suite.check.resume.saved import Compared, compare_saves
from sameloss.suite.check.resume.written import LoneFile, lone_files
from sameloss.suite.check.verdict import Finding

# Rounding needs at least so many steps to grow to its bound. A gap that comes sooner has a cause.
GROWTH_STEPS = 10


class StateFacts(NamedTuple):
    """A piece of state that differs, although the training does not."""

    key: Key
    at_resume: bool  # it differs from the run that saved it
    changes: bool  # in the uninterrupted run
    is_drawn: bool  # the training draws from it
    is_resized: bool
    is_unseeded: bool  # so it can be compared only at the resume


Fact = Finding | StateFacts | Compared | LoneFile


@dataclass
class Facts:
    """What was measured of the resumes. `found` ends at the first fact that stops measuring."""

    found: list[Fact] = field(default_factory=list)
    bound: Bound = field(default_factory=Bound)
    resumes: list[Comparison] = field(default_factory=list)
    pairs: list[list[Pair]] = field(default_factory=list)  # of each resume
    saved: list[Compared] = field(default_factory=list)
    only_rounding: bool = False  # the state came back bit for bit, and later steps did not
    has_ended: bool = False  # the training, by itself
    is_restart: bool = False  # a short run after a kill in a save: longer ones have shown the rest


def gather(
    request: Request, reference: Recording, twin: Recording, runs: Sequence[Recording]
) -> Facts:
    """Collect the facts on `runs`, which shared one folder. All but the first resumed."""
    if obstacle := repeatability.obstacle(reference, [twin, runs[0]], request.rtol):
        return Facts([obstacle])
    bound, unsteady = repeatability.measure(reference, [twin, runs[0]], request.rtol)
    facts = Facts(bound=bound, has_ended=not reference.halted, is_restart=bool(runs[0].killed_at))
    coarse = repeatability.rounding_bound([reference, *runs])
    for index, run in enumerate(runs[1:], 1):
        near = max(facts.bound.rtol, coarse.rtol if request.resume_with else 0)
        if wrong := _wrong_start(request, reference, runs[index - 1], run, near):
            facts.found.append(wrong)
            return facts
        facts.resumes.append(resume := Comparison(request, run, reference, runs[:index], unsteady))
        facts.found += _passed_over(runs[index - 1], run)
        if request.rtol is None and coarse.rtol > facts.bound.rtol and _rounds(resume, facts.bound):
            facts.bound, facts.only_rounding = coarse, resume.saw_start
        facts.pairs.append(resume.pairs(facts.bound))
        if wrong := _divergence(resume, facts) or _wrong_end(reference, run, run is runs[-1]):
            facts.found.append(wrong)
            return facts
    facts.found += _too_little(facts.resumes)
    facts.found += filter(None, [repeatability.unseen_ranks([reference, *runs])])
    # A layout of other shapes may keep other counters, and use its generators differently.
    if facts.resumes[-1].has_tensors:
        facts.found += _in_memory(facts, twin)
        for resume in facts.resumes:
            facts.saved += compare_saves(resume, twin, facts.bound.is_exact)
            facts.found += (
                [] if facts.is_restart else lone_files(resume, twin, facts.bound.is_exact)
            )
        # A file does not say which generator it holds, so one seen in memory speaks for it.
        in_memory = (differing(a.end, b.end) for pairs in facts.pairs for a, b in pairs)
        seen = {key.kind for keys in in_memory for key in keys} & {Kind.RNG}
        facts.found += [e for e in facts.saved if e.differs and e.saved.kind not in seen]
    return facts


def _wrong_start(
    request: Request, reference: Recording, before: Recording, run: Recording, rtol: float
) -> Finding | None:
    stop, start = before.numbers[-1], reference.numbers[0]
    due = next((number for number in reference.numbers if number > stop), None)
    values = {"stop": stop, "reference": reference, "before": before, "run": run}
    if not run.steps:
        return Finding("nothing_follows" if due is None else "no_step", **values)
    if (first := run.steps[0]).number > (stop if due is None else due):
        return Finding("skips_steps", **values)
    if first.number > start:
        has_other_ranks = run.ranks != reference.ranks and not request.resume_with
        return Finding("other_ranks", **values) if has_other_ranks else None
    alike = [s.number for s in reference.steps if within(first.loss, s.loss, rtol * abs(s.loss))]
    if alike and alike[0] != start:
        return Finding("counts_anew", alike=alike[0], **values)
    if alike or run.ranks != reference.ranks or run.channel != PROBE:
        return Finding("no_checkpoint_left" if before.killed_at else "starts_over", **values)
    return Finding("place_lost", **values)


def _wrong_end(reference: Recording, run: Recording, is_last: bool) -> Finding | None:
    wanted = [number for number in reference.numbers if number >= run.numbers[0]]
    if run.halted and not is_last:
        wanted = wanted[: len(run.steps)]
    if odd := set(run.numbers) ^ set(wanted):
        return Finding("other_steps", number=min(odd), is_missing=min(odd) in wanted)
    return None


def _passed_over(before: Recording, run: Recording) -> Iterator[Finding]:
    done = max((number for number in before.numbers if number < run.numbers[0]), default=None)
    for used in (save for save in before.saves if save.step == done):
        sorts = set(map(sort_of, used.paths))
        newer = [
            s for s in before.saves if s.step > used.step and sorts <= {*map(sort_of, s.paths)}
        ]
        yield from (Finding("passed_over", used=used, newer=each) for each in newer[-1:])


def _first_differences(
    resume: Comparison, pairs: list[Pair], bound: Bound
) -> tuple[Pair | None, Pair | None, list[Key]]:
    """The first step that differs, the first whose loss does, and the state in the former."""
    loss = next((pair for pair in pairs if not bound.holds(*pair)), None)
    for pair in pairs:
        if pair is loss:
            break
        keys = filter(is_training, differing(pair[0].end, pair[1].end))
        # Another command may hold the same batch in another form.
        if found := [key for key in keys if key.kind is not Kind.DATA or not resume.other_command]:
            return pair, loss, sorted(found, key=lambda key: key.role is not Role.LEARNING_RATE)
    return loss, loss, []


def _rounds(resume: Comparison, bound: Bound) -> bool:
    """Whether the run may differ from the uninterrupted one by rounding."""
    if not resume.saw_start:
        return resume.other_command or not resume.has_tensors
    first, _, _ = _first_differences(resume, resume.pairs(bound), bound)
    if resume.surely_lost or not first:
        return False
    # Noise has made the two runs differ before the resume, so its first step cannot tell.
    return is_rounding(resume, first[0].number) if bound.is_exact else resume.other_command


def _divergence(resume: Comparison, facts: Facts) -> Finding | None:
    pairs, bound = facts.pairs[-1], facts.bound
    first, loss, keys = _first_differences(resume, pairs, bound)
    states = first and (first[0].end, first[1].end)
    # Where tensors are compared after each step, state that changes nothing may still differ.
    if resume.surely_lost and pairs and not bound.is_exact and first is not pairs[0]:
        first, keys, states = pairs[0], resume.surely_lost, resume.starts
    if not first:
        return None
    so_far = pairs[: pairs.index(first)]
    has_grown = any(relative_gap(*pair) > bound.rtol / MULTIPLE for pair in so_far)
    if facts.only_rounding and first is loss and len(so_far) >= GROWTH_STEPS and has_grown:
        return Finding("rounding_grows", bound=bound.rtol, last=so_far[-1][0].number)
    divergence = Divergence(resume, *first, same_loss=first is not loss)
    return Finding(
        "diverges", divergence=divergence, keys=keys, states=states, loss=loss, bound=bound
    )


def _too_little(resumes: list[Comparison]) -> Iterator[Finding]:
    for resume in resumes:
        run = resume.run
        # A wrong update shows in the parameters at once, but in the loss only a step later.
        sees_weights = resume.has_tensors and any(
            k.kind is Kind.PARAMETERS for k in run.steps[0].end
        )
        if len(run.steps) < 2 and not sees_weights:
            yield Finding("one_step", run=run)
        if not resume.has_tensors and (run.has_tensors or resume.reference.has_tensors):
            yield Finding("other_layout", run=run)
    if len({each.number for each in resumes}) < len(resumes):
        yield Finding("same_checkpoint")


def _in_memory(facts: Facts, twin: Recording) -> Iterator[StateFacts]:
    resume, (step, right) = facts.resumes[-1], facts.pairs[-1][-1]
    reference, (actual, expected) = resume.reference, resume.starts
    drawn, still_drawn = reference.drawn(reference.numbers), reference.drawn(reference.numbers[1:])
    keys = differing(step.end, right.end) + ([] if facts.bound.is_exact else _drifted(resume, twin))
    for key in filter(resume.is_unseeded, differing(actual, expected)):
        is_weight = key.role in (Role.PARAMETER, Role.BUFFER)
        if key in actual and key in expected and (is_weight or key in still_drawn):
            keys.append(key)
    for key in keys:
        yield StateFacts(
            key,
            at_resume=key in resume.lost,
            changes=key in resume.changing,
            is_drawn=key in drawn,
            is_resized=resume.is_resized(key, step.number),
            is_unseeded=resume.is_unseeded(key),
        )


def _drifted(resume: Comparison, twin: Recording) -> list[Key]:
    """With rounding, the probe's `extra` is compared by its samples, after the first step."""
    number, runs = resume.number, (resume.run, resume.reference, twin)
    groups: dict[str, set[Key]] = {}
    for entry in resume.reference.entries[number].values():
        for key in entry.samples.keys() & entry.after.keys():
            groups.setdefault(key.name.partition(".")[0], set()).add(key)
    bound = drift_bound(resume.run, resume.reference, number)
    return [
        Key(Role.EXTRA, group)
        for group, keys in sorted(groups.items())
        if has_drifted(
            [[x for k in sorted(keys) for x in r.samples(number, k)] for r in runs], bound
        )
    ]
