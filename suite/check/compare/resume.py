"""Decides from the recorded runs whether a resumed run follows the uninterrupted one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sameloss.common.assertions import within
from sameloss.common.recording.history import Step
from sameloss.common.recording.state import kind_of
from sameloss.suite.check.compare.cause import Cause, Evidence, describe_difference
from sameloss.suite.check.compare.pooling import pooled
from sameloss.suite.check.compare.recording import Recording
from sameloss.suite.check.compare.tolerance import (
    CannotTell,
    Tolerance,
    differing,
    measure,
    moving,
    relative_gap,
    rounding,
    span,
)
from sameloss.suite.check.probe import state_keys
from sameloss.suite.judge.mismatches import Mismatch, Mismatches
from sameloss.suite.judge.verdict import Verdict

Pairs = list[tuple[Step, Step]]


def judge_resume(
    reference: Recording,
    twin: Recording,
    runs: Sequence[Recording],
    rtol: float | None = None,
    other_command: bool = False,
) -> Verdict:
    """`runs` shared one checkpoint folder, and all but the first resumed. Raises CannotTell."""
    tolerance = measure(reference, [twin, runs[0]], rtol)
    coarse = rounding([reference, *runs])
    if other_command and rtol is None and coarse.rtol > tolerance.rtol:
        tolerance = replace(tolerance, rtol=coarse.rtol, notes=coarse.notes)
    verdict = Verdict(notes=[*tolerance.notes, *missing_rank_notes([reference, *runs])])
    reference, *resumed = (_visible(run, tolerance) for run in (reference, *runs[1:]))
    if other_command:
        reference, *resumed = pooled([reference, *resumed])
    followed: list[Pairs] = []
    for before, run in zip(runs, resumed, strict=False):
        if _starts_wrongly(reference, before, run, tolerance, verdict):
            return verdict
        if run.ranks != reference.ranks and not other_command:
            raise CannotTell(
                f"Ranks {list(reference.ranks)} called the probe before the stop, and "
                f"{list(run.ranks)} after it. For another world size, use --resume-with."
            )
        pairs = _follow(reference, run, tolerance, verdict)
        if verdict.problems:
            if 0 < max(relative_gap(*pair) for pair in pairs) <= coarse.rtol and verdict.lost in (
                ["optimizer"],
                ["parameters"],
            ):
                verdict.notes.append(
                    "The losses stay within rounding, so sums in another order may be all there "
                    f"is to it. To allow that, pass --rtol {coarse.rtol:.2g}."
                )
            return verdict
        if _ends_wrongly(reference, run, run is resumed[-1], verdict):
            return verdict
        followed.append(pairs)
    for run, pairs in zip(resumed, followed, strict=True):
        _require_enough(run, pairs)
    starts = [run.numbers[0] for run in resumed]
    if len(set(starts)) < len(starts):
        verdict.notes.append("Two resumes began at the same step: put a save between the stops.")
    # Another command may keep other counters, and use its generators differently.
    if not other_command:
        verdict.notes += _dormant(reference, followed[-1])
    return verdict


def missing_rank_notes(runs: Sequence[Recording]) -> list[str]:
    """Return a note if only some ranks of a run called the probe."""
    return [
        f"Only {len(run.ranks)} of {run.world} ranks called the probe: the rest went unseen."
        for run in runs
        if 0 < len(run.ranks) < run.world
    ][:1]


def _visible(run: Recording, tolerance: Tolerance) -> Recording:
    steps = [tolerance.visible(step) for step in run.steps]
    return replace(run, history=replace(run.history, steps=steps))


def _starts_wrongly(
    reference: Recording, before: Recording, run: Recording, tolerance: Tolerance, verdict: Verdict
) -> bool:
    stop = before.numbers[-1]
    due = next((number for number in reference.numbers if number > stop), None)
    if not run.steps and due is None:
        raise CannotTell(f"Nothing follows step {stop} to compare. Choose an earlier --stop-at.")
    if not run.steps:
        verdict.problems.append(
            f"Started again after step {stop}, the command made no step. The uninterrupted run "
            f"goes on to step {reference.numbers[-1]}."
        )
        return True
    first = run.steps[0]
    if first.number <= reference.numbers[0]:
        alike = [
            step.number
            for step in reference.steps
            if within(first.loss, step.loss, tolerance.rtol * abs(step.loss))
        ]
        if alike and alike[0] != reference.numbers[0]:
            raise CannotTell(
                f"After the stop, what the command calls step {first.number} has the loss of step "
                f"{alike[0]}.\nGive the probe a step that counts on across resumes."
            )
        if alike or run.ranks != reference.ranks:
            raise CannotTell(
                f"Killed at step {stop}, the command started over at step {first.number} instead "
                f"of resuming.\nIf it had not saved yet, try a later stop, such as --stop-at "
                f"{max(2 * stop, stop + 5)}. It must save to {{dir}}, and load what it finds there."
            )
        problem = f"starts again at step {first.number}, with another loss than a fresh run's"
        why = "It loaded something, but not its place in the training."
    elif first.number > (stop if due is None else due):
        problem = f"goes on at step {first.number}, although it was killed at step {stop}"
        why = "It skips steps that no checkpoint can hold."
    else:
        return False
    verdict.problems.append(f"The resumed run {problem}.")
    _name([Cause("data", why)], verdict)
    return True


def _follow(reference: Recording, run: Recording, tolerance: Tolerance, verdict: Verdict) -> Pairs:
    mismatches = Mismatches(tolerance.standard("the uninterrupted run", reference.steps), verdict)
    mismatches.follow_steps(run.label, run.steps)
    pairs, ranks = mismatches.pairs, len(reference.ranks)
    for step, right in pairs:
        if keys := list(filter(state_keys.is_training, differing(step, right))):
            text = describe_difference(keys, step, right, ranks)
            mismatches.found.append(Mismatch(step.number, "the update", text))
    if first := mismatches.first():
        verdict.problems.append(
            f"Resumed at step {run.numbers[0]}, the run leaves the uninterrupted one at step "
            f"{first.step}: {first.text}."
        )
        loss = mismatches.first("the forward pass")
        if loss and loss is not first:
            verdict.problems.append(f"It shows at step {loss.step}: {loss.text}.")
        so_far = [pair for pair in pairs if pair[0].number <= first.step]
        _name(Evidence(so_far, reference.steps, tolerance.rtol, ranks).causes(), verdict)
    return pairs


def _name(causes: list[Cause], verdict: Verdict) -> None:
    for kind, why in causes:
        verdict.lost += [kind] if kind else []
        said = verdict.problems[0].lower().endswith(why.lower())
        words = [f"Not restored: {kind}." if kind else "", "" if said else why]
        verdict.problems.append(" ".join(words).strip())


def _ends_wrongly(reference: Recording, run: Recording, last: bool, verdict: Verdict) -> bool:
    wanted = [number for number in reference.numbers if number >= run.numbers[0]]
    if run.halted and not last:
        wanted = wanted[: len(run.steps)]
    if run.numbers != wanted:
        odd = min(set(run.numbers) ^ set(wanted))
        ours, theirs = ("does not make", "does") if odd in wanted else ("makes", "does not")
        verdict.problems.append(
            f"The resumed run {ours} step {odd}, and the uninterrupted one {theirs}."
        )
    return bool(verdict.problems)


def _require_enough(run: Recording, pairs: Pairs) -> None:
    """A wrong update shows in the parameters at once, but in the loss only a step later."""
    if len(pairs) < 2 and not any(kind_of(key) == "parameters" for key in pairs[0][0].fingerprints):
        raise CannotTell(
            f"Only {span(run.numbers)} could be compared after a resume, and lost optimizer state "
            "shows a step later.\nLeave two steps or more after each --stop-at."
        )


def _dormant(reference: Recording, pairs: Pairs) -> Iterator[str]:
    """Report state that still differs at the end, although it has not changed the training."""
    step, right = pairs[-1]
    window = reference.steps[-len(pairs) - 1 :]
    ever, lately = moving(reference.steps), moving(window)
    for key in differing(step, right):
        text = describe_difference([key], step, right, len(reference.ranks))
        # A generator is harmless if nothing draws from it, or if its draws have changed nothing.
        harmless = kind_of(key) == "rng" and (key not in ever or key in lately)
        if reference.halted and not harmless and kind_of(key) != "optimizer":
            raise CannotTell(
                f"The training is the same up to step {step.number}, but {text}, and that may tell "
                "later.\nRestore it, or raise --steps until it takes effect or the training ends."
            )
        yield f"Without effect up to step {step.number}: {text}."
