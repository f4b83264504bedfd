"""The verdict on a resume: a pure function of the lives."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sameloss.common.assertions import within
from sameloss.common.history import Step
from sameloss.common.state import kind_of
from sameloss.suite.check import marks
from sameloss.suite.check.cause import Cause, Evidence, told
from sameloss.suite.check.journal import Life
from sameloss.suite.check.pooling import pooled
from sameloss.suite.check.yardstick import (
    CannotTell,
    Yardstick,
    differing,
    measure,
    moving,
    relative_gap,
    rounding,
    span,
)
from sameloss.suite.judge.departures import Departure, Departures
from sameloss.suite.judge.verdict import Verdict

Pairs = list[tuple[Step, Step]]


def judge_resume(
    reference: Life,
    twin: Life,
    lives: Sequence[Life],
    rtol: float | None = None,
    other_command: bool = False,
) -> Verdict:
    """`lives` shared one folder: all but the first resumed. Raises CannotTell."""
    yardstick = measure(reference, [twin, lives[0]], rtol)
    coarse = rounding([reference, *lives])
    if other_command and rtol is None and coarse.rtol > yardstick.rtol:
        yardstick = replace(yardstick, rtol=coarse.rtol, notes=coarse.notes)
    verdict = Verdict(notes=[*yardstick.notes, *unheard([reference, *lives])])
    reference, *resumed = (_visible(life, yardstick) for life in (reference, *lives[1:]))
    if other_command:
        reference, *resumed = pooled([reference, *resumed])
    followed: list[Pairs] = []
    for before, life in zip(lives, resumed, strict=False):
        if _starts_wrongly(reference, before, life, yardstick, verdict):
            return verdict
        if life.ranks != reference.ranks and not other_command:
            raise CannotTell(
                f"Ranks {list(reference.ranks)} called the probe before the stop, and "
                f"{list(life.ranks)} after it. For another world size, use --resume-with."
            )
        pairs = _follow(reference, life, yardstick, verdict)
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
        if _ends_wrongly(reference, life, life is resumed[-1], verdict):
            return verdict
        followed.append(pairs)
    for life, pairs in zip(resumed, followed, strict=True):
        _require_enough(life, pairs)
    starts = [life.numbers[0] for life in resumed]
    if len(set(starts)) < len(starts):
        verdict.notes.append("Two resumes began at the same step: put a save between the stops.")
    # Another command may count and draw in its own way.
    if not other_command:
        verdict.notes += _dormant(reference, followed[-1])
    return verdict


def unheard(lives: Sequence[Life]) -> list[str]:
    return [
        f"Only {len(life.ranks)} of {life.world} ranks called the probe: the rest went unseen."
        for life in lives
        if 0 < len(life.ranks) < life.world
    ][:1]


def _visible(life: Life, yardstick: Yardstick) -> Life:
    steps = [yardstick.visible(step) for step in life.steps]
    return replace(life, history=replace(life.history, steps=steps))


def _starts_wrongly(
    reference: Life, before: Life, life: Life, yardstick: Yardstick, verdict: Verdict
) -> bool:
    stop = before.numbers[-1]
    due = next((number for number in reference.numbers if number > stop), None)
    if not life.steps and due is None:
        raise CannotTell(f"Nothing follows step {stop} to compare. Choose an earlier --stop-at.")
    if not life.steps:
        verdict.problems.append(
            f"Started again after step {stop}, the command made no step. The uninterrupted run "
            f"goes on to step {reference.numbers[-1]}."
        )
        return True
    first = life.steps[0]
    if first.number <= reference.numbers[0]:
        alike = [
            step.number
            for step in reference.steps
            if within(first.loss, step.loss, yardstick.rtol * abs(step.loss))
        ]
        if alike and alike[0] != reference.numbers[0]:
            raise CannotTell(
                f"After the stop, what the command calls step {first.number} has the loss of step "
                f"{alike[0]}.\nGive the probe a step that counts on across resumes."
            )
        if alike or life.ranks != reference.ranks:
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


def _follow(reference: Life, life: Life, yardstick: Yardstick, verdict: Verdict) -> Pairs:
    departures = Departures(yardstick.standard("the uninterrupted run", reference.steps), verdict)
    departures.follow_steps(life.label, life.steps)
    pairs, ranks = departures.pairs, len(reference.ranks)
    for step, right in pairs:
        if keys := list(filter(marks.is_training, differing(step, right))):
            text = told(keys, step, right, ranks)
            departures.found.append(Departure(step.number, "the update", text))
    if first := departures.first():
        verdict.problems.append(
            f"Resumed at step {life.numbers[0]}, the run leaves the uninterrupted one at step "
            f"{first.step}: {first.text}."
        )
        loss = departures.first("the forward pass")
        if loss and loss is not first:
            verdict.problems.append(f"It shows at step {loss.step}: {loss.text}.")
        so_far = [pair for pair in pairs if pair[0].number <= first.step]
        _name(Evidence(so_far, reference.steps, yardstick.rtol, ranks).causes(), verdict)
    return pairs


def _name(causes: list[Cause], verdict: Verdict) -> None:
    for kind, why in causes:
        verdict.lost += [kind] if kind else []
        said = verdict.problems[0].lower().endswith(why.lower())
        words = [f"Not restored: {kind}." if kind else "", "" if said else why]
        verdict.problems.append(" ".join(words).strip())


def _ends_wrongly(reference: Life, life: Life, last: bool, verdict: Verdict) -> bool:
    wanted = [number for number in reference.numbers if number >= life.numbers[0]]
    if life.halted and not last:
        wanted = wanted[: len(life.steps)]
    if life.numbers != wanted:
        odd = min(set(life.numbers) ^ set(wanted))
        ours, theirs = ("does not make", "does") if odd in wanted else ("makes", "does not")
        verdict.problems.append(
            f"The resumed run {ours} step {odd}, and the uninterrupted one {theirs}."
        )
    return bool(verdict.problems)


def _require_enough(life: Life, pairs: Pairs) -> None:
    """A wrong update shows in the parameters at once, but in the loss only a step later."""
    if len(pairs) < 2 and not any(kind_of(key) == "parameters" for key in pairs[0][0].marks):
        raise CannotTell(
            f"Only {span(life.numbers)} could be compared after a resume, and lost optimizer state "
            "shows a step later.\nLeave two steps or more after each --stop-at."
        )


def _dormant(reference: Life, pairs: Pairs) -> Iterator[str]:
    """State that still differs at the end, although the training has been the same."""
    step, right = pairs[-1]
    window = reference.steps[-len(pairs) - 1 :]
    ever, lately = moving(reference.steps), moving(window)
    for key in differing(step, right):
        text = told([key], step, right, len(reference.ranks))
        # A generator is cleared if nothing draws from it, or if its draws have done no harm.
        cleared = kind_of(key) == "rng" and (key not in ever or key in lately)
        if reference.halted and not cleared and kind_of(key) != "optimizer":
            raise CannotTell(
                f"The training is the same up to step {step.number}, but {text}, and that may tell "
                "later.\nRestore it, or raise --steps until it takes effect or the training ends."
            )
        yield f"Without effect up to step {step.number}: {text}."
