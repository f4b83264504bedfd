"""Whether a resumed run starts and ends at the steps where it should."""

from sameloss.common.assertions import within
from sameloss.suite.check.compare.tolerance import CannotTell
from sameloss.suite.check.probe.log import PROBE
from sameloss.suite.check.recording import Recording, checkpoints, sort_of


class StartedOver(CannotTell):
    """After a stop, the command loaded nothing."""


def wrong_start(
    reference: Recording, before: Recording, run: Recording, rtol: float
) -> tuple[str, str] | None:
    """Return the problem, and its reason if the place in the training was lost."""
    stop = before.numbers[-1]
    due = next((number for number in reference.numbers if number > stop), None)
    if not run.steps and due is None:
        raise CannotTell(f"Nothing follows step {stop} to compare. Choose an earlier --stop-at.")
    if not run.steps:
        return (
            f"Started again after step {stop}, the command made no step. The uninterrupted run "
            f"goes on to step {reference.numbers[-1]}.",
            "",
        )
    first = run.steps[0]
    if first.number > (stop if due is None else due):
        return (
            f"The resumed run goes on at step {first.number}, although it was killed at step "
            f"{stop}.",
            "It skips steps that no checkpoint can hold.",
        )
    if first.number > reference.numbers[0]:
        return None
    alike = [s.number for s in reference.steps if within(first.loss, s.loss, rtol * abs(s.loss))]
    if alike and alike[0] != reference.numbers[0]:
        raise CannotTell(
            f"After the stop, what the command calls step {first.number} has the loss of step "
            f"{alike[0]}.\nGive the probe a step that counts on across resumes."
        )
    if alike or run.ranks != reference.ranks or run.channel != PROBE:
        raise StartedOver(
            f"Killed at step {stop}, the command started over at step {first.number} instead of "
            f"resuming.\n{_advice(reference, before)}"
        )
    return (
        f"The resumed run starts again at step {first.number}, with another loss than a fresh "
        "run's.",
        "It loaded something, but not its place in the training.",
    )


def wrong_end(reference: Recording, run: Recording, is_last: bool) -> str | None:
    wanted = [number for number in reference.numbers if number >= run.numbers[0]]
    if run.halted and not is_last:
        wanted = wanted[: len(run.steps)]
    if run.numbers == wanted:
        return None
    odd = min(set(run.numbers) ^ set(wanted))
    ours, theirs = ("does not make", "does") if odd in wanted else ("makes", "does not")
    return f"The resumed run {ours} step {odd}, and the uninterrupted one {theirs}."


def passed_over(before: Recording, run: Recording) -> str | None:
    """Return a note if the run resumed from an older checkpoint than the newest of its kind."""
    done = max((number for number in before.numbers if number < run.numbers[0]), default=None)
    used = next((save for save in before.saves if save.step == done), None)
    if not used:
        return None
    sorts = set(map(sort_of, used.paths))
    newer = [s for s in before.saves if s.step > used.step and sorts <= {*map(sort_of, s.paths)}]
    if not newer:
        return None
    return (
        f"It resumed from an older checkpoint, that of step {used.step}. A newer one was passed "
        f"over: {newer[-1].paths[0]}, saved after step {newer[-1].step}."
    )


def _advice(reference: Recording, before: Recording) -> str:
    stop = before.numbers[-1]
    later = next((step + 2 for step in checkpoints(reference.saves) if step >= stop), None)
    wrote = f" It had written {before.saves[-1].paths[0]}." if before.saves else ""
    return (
        f"If it had not saved yet, try a later stop, such as --stop-at "
        f"{later or max(2 * stop, stop + 5)}. It must save to {{dir}}, and load what it finds "
        f"there.{wrote}"
    )
