"""Makes the runs of `check --record` and of `check --baseline`, and gives their verdicts."""

from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.suite.check import repeatability
from sameloss.suite.check.against.bounds import coarsest_rounding
from sameloss.suite.check.against.running import TRACED_STEPS, counted_passes, obstacle_in
from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.baseline import files, messages, restoring, storing
from sameloss.suite.check.baseline.judging import Judge
from sameloss.suite.check.messages import said
from sameloss.suite.check.probe.trace import Trace, TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runner.schedule import Schedule
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.check.verdict import CANNOT_TELL, verdict
from sameloss.suite.results import Result


def record(runs: Runs, path: Path) -> Result:
    """Run the command five times, and keep one run with the bounds that the others give."""
    request = runs.request
    first = _run(runs, "first run", TracePlan(is_outline=True), request.route().last)
    if obstacle := obstacle_in(first, "command"):
        return _unrecorded(f"A baseline needs the model's tensors, but {obstacle}.")
    if len(first.steps) < 2:
        return _unrecorded("The command made only one step, and a baseline needs two or more.")
    plan, last = _plan(first.traces[0]), first.numbers[-1]
    original = _run(runs, "recorded", plan, last)
    if unrepeatable := repeatability.obstacle(first, [original], request.rtol):
        return _unrecorded(said(unrepeatable))
    rounding = coarsest_rounding(original)
    coarsely = replace(plan, perturbation=rounding.coarse_share, seed=1)
    fine = _run(runs, "perturbed finely", replace(plan, perturbation=rounding.fine_share), last)
    coarse = _run(runs, "perturbed", coarsely, last)
    mirrored = _run(runs, "perturbed back", replace(coarsely, is_mirrored=True), last)
    for run in (original, fine, coarse, mirrored):
        if obstacle_in(run, "command") or run.numbers != first.numbers:
            raise CommandError.of(
                run.label, "did not repeat the steps of its first run", run.output
            )

    whole = WholeRun(original, original, fine, coarse, rounding, request.rtol, runs.ignoring)
    baseline = storing.baseline_of(whole, mirrored, first)
    try:
        size = files.write(path, baseline)
    except UsageError as error:
        raise CommandError(f"Nothing was recorded: {error}.") from None
    judge = Judge(baseline, restoring.recording_of(baseline), original, request, runs.ignoring)
    result = messages.recorded(path, size, baseline, judge.by_bounds())
    return replace(result, notes=(rounding.origin.replace("the original", "the command"),))


def check_baseline(runs: Runs, path: Path) -> Result:
    """Run the command once, and compare it with the file."""
    baseline = files.read(path)
    original = restoring.recording_of(baseline)
    plan = _plan(original.traces[0])
    new = _run(runs, "new run", plan, original.numbers[-1], original.numbers[0])
    runs.recordings.insert(0, original)  # for the report's chart of the losses
    if obstacle := obstacle_in(new, "command"):
        return verdict(CANNOT_TELL, f"Nothing was compared, since {obstacle}.")
    return Judge(baseline, original, new, runs.request, runs.ignoring).verdict()


def _plan(first: Trace) -> TracePlan:
    """Calls are pooled, since that suits any layout that a later run may have."""
    return TracePlan(TRACED_STEPS, pools=True, passes=counted_passes(first))


def _run(runs: Runs, label: str, plan: TracePlan, last: int, first: int = 1) -> Recording:
    """Make a run to step `last`. It counts from `first`, unless it calls the probe."""
    schedule = Schedule.until(last, first_step=lambda _: first, reads_end=True)
    require_steps(run := runs.run(Job(label, runs.request.command, schedule, trace=plan)))
    return run


def _unrecorded(reason: str) -> Result:
    return verdict(CANNOT_TELL, reason, "Nothing was recorded.")
