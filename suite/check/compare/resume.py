"""Decides from the recorded runs whether a resumed run follows the uninterrupted one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sameloss.common.assertions import within
from sameloss.common.recording.history import Step
from sameloss.common.recording.state import kind_of
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.compare import course, dormant
from sameloss.suite.check.compare.cause import Cause, Evidence, describe_difference, surely_lost
from sameloss.suite.check.compare.resumed import Resumed
from sameloss.suite.check.compare.rounding import is_rounding
from sameloss.suite.check.compare.saved import SavedDifference
from sameloss.suite.check.compare.tolerance import (
    NOISE_LIMIT,
    CannotTell,
    Tolerance,
    differing,
    measure,
    missing_rank_notes,
    relative_gap,
    rounding,
    span,
)
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.recording import Recording
from sameloss.suite.judge.mismatches import Mismatch, Mismatches
from sameloss.suite.judge.verdict import Verdict

Pairs = list[tuple[Step, Step]]
# Rounding needs at least so many steps to grow to its bound. A gap that comes sooner has a cause.
GROWTH_STEPS = 10


@dataclass
class ResumeVerdict(Verdict):
    """With what a pass rests on."""

    resumes: list[Resumed] = field(default_factory=list)
    tolerance: Tolerance = field(default_factory=Tolerance)
    saved: SavedDifference = field(default_factory=SavedDifference)
    only_rounding: bool = False  # the state came back bit for bit, and later steps did not

    def name(self, causes: Sequence[Cause]) -> None:
        for kind, why, differences in causes:
            self.differences += differences
            self.lost += [kind] if kind else []
            said = self.problems[0].lower().endswith(why.lower())
            words = [f"Not restored: {kind}." if kind else "", "" if said else why]
            self.problems.append(" ".join(words).strip())


def judge_resume(
    reference: Recording,
    twin: Recording,
    runs: Sequence[Recording],
    rtol: float | None = None,
    other_command: bool = False,
    may_doubt: bool = True,
    losses_only: bool = False,
) -> ResumeVerdict:
    """`runs` shared one checkpoint folder, and all but the first resumed. Raises CannotTell.

    `may_doubt` is off for a short run, once a longer one has shown what lies dormant."""
    verdict = ResumeVerdict(tolerance=measure(reference, [twin, runs[0]], rtol))
    _follow_all(verdict, reference, runs, other_command, losses_only, may_widen=rtol is None)
    if not verdict.problems:
        for resumed in verdict.resumes:
            _require_enough(resumed, losses_only)
        if len({each.number for each in verdict.resumes}) < len(verdict.resumes):
            verdict.notes.append(
                "Two resumes began at the same step: put a save between the stops."
            )
        found = dormant.review(verdict.resumes, twin, verdict.tolerance, may_doubt)
        verdict.saved = found.saved
        verdict.notes += found.notes
        if found.causes:
            verdict.problems.append(
                f"Resumed at step {verdict.resumes[0].number}, the run has the losses of the "
                "uninterrupted one, but not all its state."
            )
            verdict.name(found.causes)
    unseen = missing_rank_notes([reference, *runs], losses_only or bool(verdict.problems))
    verdict.notes[:0] = [*verdict.tolerance.notes, *unseen]
    return verdict


def _follow_all(
    verdict: ResumeVerdict,
    reference: Recording,
    runs: Sequence[Recording],
    other_command: bool,
    losses_only: bool,
    may_widen: bool,
) -> None:
    unsteady, coarse = verdict.tolerance.ignored, rounding([reference, *runs])
    coarse = replace(coarse, ignored=unsteady)
    for index, run in enumerate(runs[1:], 1):
        near = max(verdict.tolerance.rtol, coarse.rtol * other_command)
        if wrong := course.wrong_start(reference, runs[index - 1], run, near):
            verdict.problems.append(wrong[0])
            verdict.name([Cause("data", wrong[1])] if wrong[1] else [])
            return
        if run.ranks != reference.ranks and not other_command:
            raise CannotTell(
                f"Ranks {list(reference.ranks)} made steps before the stop, and "
                f"{list(run.ranks)} after it. For another world size, use --resume-with."
            )
        resumed = Resumed(run, reference, runs[:index], unsteady, other_command, losses_only)
        verdict.resumes.append(resumed)
        verdict.notes += filter(None, [course.passed_over(runs[index - 1], run)])
        if (
            may_widen
            and coarse.rtol > verdict.tolerance.rtol
            and _rounds(resumed, verdict.tolerance)
        ):
            verdict.tolerance, verdict.only_rounding = coarse, resumed.saw_start
        _follow(resumed, verdict)
        if not verdict.problems:
            verdict.problems += filter(None, [course.wrong_end(reference, run, run is runs[-1])])
        if verdict.problems:
            return


def _rounds(resumed: Resumed, tolerance: Tolerance) -> bool:
    """Whether the run may differ from the uninterrupted one by rounding."""
    if not resumed.saw_start:
        return not resumed.is_whole or resumed.other_command
    if surely_lost(resumed) or not (first := _mismatches(resumed, tolerance, Verdict()).first()):
        return False
    # Noise has made the two runs differ before the resume, so its first step cannot tell.
    return resumed.other_command if not tolerance.tensors else is_rounding(resumed, first.step)


def _mismatches(resumed: Resumed, tolerance: Tolerance, verdict: Verdict) -> Mismatches:
    pairs, ranks = resumed.pairs(tolerance), len(resumed.reference.ranks)
    standard = tolerance.standard("the uninterrupted run", [right for _, right in pairs])
    mismatches = Mismatches(standard, verdict)
    mismatches.follow_steps(resumed.run.label, [step for step, _ in pairs])
    for step, right in pairs:
        keys = list(filter(state_keys.is_training, differing(step, right)))
        # Another command may hold the same batch in another form.
        if keys := [key for key in keys if kind_of(key) != "data" or not resumed.other_command]:
            text = describe_difference(keys, step, right, ranks)
            mismatches.found.append(Mismatch(step.number, "the update", text))
    return mismatches


def _follow(resumed: Resumed, verdict: ResumeVerdict) -> None:
    tolerance = verdict.tolerance
    mismatches = _mismatches(resumed, tolerance, verdict)
    pairs, first = mismatches.pairs, mismatches.first()
    lost = surely_lost(resumed)
    # Where tensors are compared after each step, state that changes nothing may still differ.
    if lost and pairs and not tolerance.tensors and (not first or first.step > resumed.number):
        text = describe_difference(lost, *resumed.starts, len(resumed.reference.ranks))
        first = Mismatch(resumed.number, "the data", text)
    if not first:
        return
    loss = mismatches.first("the forward pass")
    if verdict.only_rounding and loss is first:
        _require_a_jump(resumed, [pair for pair in pairs if pair[0].number < first.step], tolerance)
    verdict.problems.append(
        f"Resumed at step {resumed.number}, the run leaves the uninterrupted one at step "
        f"{first.step}: {first.text}."
    )
    if loss and loss is not first:
        verdict.problems.append(f"It shows at step {loss.step}: {loss.text}.")
    step, right = next(pair for pair in pairs if pair[0].number == first.step)
    same_loss = within(step.loss, right.loss, tolerance.rtol * abs(right.loss))
    verdict.name(Evidence(resumed, step, right, same_loss).causes())


def _require_a_jump(resumed: Resumed, so_far: Pairs, tolerance: Tolerance) -> None:
    gap = max((relative_gap(*pair) for pair in so_far), default=0)
    if len(so_far) >= GROWTH_STEPS and gap > tolerance.rtol / MULTIPLE:
        last = so_far[-1][0].number
        raise CannotTell(
            f"The state is identical at the resume, and rounding follows. It grows past its bound "
            f"of {tolerance.rtol:.2g} after step {last}, so later steps cannot be compared.\n"
            f"Pass --steps {last}, or --rtol {max(NOISE_LIMIT, MULTIPLE * tolerance.rtol):.2g}."
        )


def _require_enough(resumed: Resumed, losses_only: bool) -> None:
    """A wrong update shows in the parameters at once, but in the loss only a step later."""
    run = resumed.run
    sees_weights = any(kind_of(key) == "parameters" for key in run.steps[0].fingerprints)
    if len(run.steps) < 2 and not (sees_weights and resumed.is_whole):
        raise CannotTell(
            f"Only {span(run.numbers)} could be compared after a resume, and lost optimizer state "
            "shows a step later.\nLeave two steps or more after each --stop-at."
        )
    if not resumed.is_whole and not losses_only and _has_tensors(resumed.reference, run):
        raise CannotTell(
            f"The losses are the same in {span(run.numbers)}, but no tensor was compared: the two "
            "commands have other ranks or shapes. Lost moments or a lost average can leave the "
            "losses as they are.\nCheck a resume in the same layout too. To accept a verdict on "
            "the losses alone, pass --losses-only."
        )


def _has_tensors(*runs: Recording) -> bool:
    return any(state_keys.is_tensor(key) for run in runs for key in run.steps[0].fingerprints)
