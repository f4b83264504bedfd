"""Makes the runs of `check --against`, and gives its verdict."""

import math
import shutil
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sameloss.suite.check.compare.against import judge_against
from sameloss.suite.check.compare.coverage import agreement
from sameloss.suite.check.compare.tolerance import CannotTell, coarsest_type, measure, span
from sameloss.suite.check.port import coverage
from sameloss.suite.check.port.bounds import Rounding
from sameloss.suite.check.port.judging import judge_port
from sameloss.suite.check.port.pairing import Pairing, pair
from sameloss.suite.check.port.places import TracedStep
from sameloss.suite.check.port.whole_run import Rates, WholeRun
from sameloss.suite.check.port.wording import SIDES, listed
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.probe.trace import Trace, TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Command
from sameloss.suite.check.runner.controller import Schedule
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.judge.verdict import Verdict

# A warm-up may start at a rate of 0, and momentum and betas first show in the second update.
TRACED_STEPS = 3
MAX_ELEMENTS = 500_000_000  # the store takes 12 bytes for each, and 16 with --same-start


class Traced(NamedTuple):
    recording: Recording
    steps: list[Trace]
    rates: Rates


def check_port(runs: Runs) -> tuple[Verdict, list[str]]:
    """Return the verdict, and the lines that word a pass."""
    request, last = runs.request, runs.request.route().last
    reference = _run(runs, "original", request.command, last, TracePlan())
    if request.losses_only:
        return _by_losses(runs, reference.recording, "you asked for that (--losses-only)")
    first = reference.recording.numbers[0]
    surveyed, obstacle = None, _obstacle(reference, SIDES[0])
    if not obstacle:
        surveyed = _run(runs, "port, one step", request.against, first, TracePlan())
        runs.recordings.pop()  # its one loss is no part of the report
        obstacle = _obstacle(surveyed, SIDES[1])
    if surveyed and not obstacle:
        pairing = pair(reference.steps[0], surveyed.steps[0])
        if pairing.tensors:
            try:
                return _by_layers(runs, reference, surveyed, pairing)
            finally:
                shutil.rmtree(runs.scratch / "store", ignore_errors=True)
        obstacle = "no tensor of the port has the name or the shape of one of the original"
    return _by_losses(runs, reference.recording, obstacle)


def _by_losses(runs: Runs, reference: Recording, obstacle: str) -> tuple[Verdict, list[str]]:
    request = runs.request
    if request.same_start:
        raise CannotTell(f"--same-start cannot copy the weights: {obstacle}.")
    last = request.route().last
    twin = _run(runs, "original, repeated", request.command, last, None).recording
    measure(reference, [twin], request.rtol)  # raises now if no verdict is possible
    other = _run(runs, "port", request.against, last, None).recording
    verdict = judge_against(reference, twin, other, request.rtol, request.losses_only)
    keys = (key for run in (reference, other) for key in run.steps[0].fingerprints)
    if not verdict.problems and not request.losses_only and any(map(state_keys.is_tensor, keys)):
        raise CannotTell(
            f"The losses are the same in {span(reference.numbers)}, but no tensor was compared: "
            f"{obstacle}. Wrong gradients can leave the losses as they are.\nCompare the two on "
            "one rank each. To accept a verdict on the losses alone, pass --losses-only."
        )
    verdict.notes.append(f"This verdict rests on the losses alone: {obstacle}.")
    return verdict, [] if verdict.problems else [agreement(verdict)]


def _by_layers(
    runs: Runs, reference: Traced, surveyed: Traced, pairing: Pairing
) -> tuple[Verdict, list[str]]:
    request, last = runs.request, runs.request.route().last
    ours, theirs = reference.steps[0], surveyed.steps[0]
    lacking = [name for name in pairing.unpaired[1] if theirs.tensors[name].is_trained]
    if request.same_start and lacking:
        raise CannotTell(
            f"--same-start finds no tensor of the original for {listed(lacking)}.\nGive them the "
            "original's names and shapes, or load the weights with `load_portable` and a mapping."
        )
    store = runs.scratch / "store"
    store.mkdir(parents=True)
    slots = {names[0]: index for index, names in enumerate(pairing.tensors)}
    _require_room(store, ours, list(slots), TRACED_STEPS + request.same_start)
    plan = TracePlan(TRACED_STEPS, ours.passes, str(store), slots)
    filling = replace(plan, fills_store=True, same_start=request.same_start)
    original = _run(runs, "original, repeated", request.command, last, filling)
    measure(reference.recording, [original.recording], request.rtol)  # raises if they differ

    rounding = Rounding(coarsest_type([reference.recording, surveyed.recording]))
    nudging = replace(plan, steps=1, nudge=rounding.nudge)
    nudged = _run(
        runs, "original, one step", request.command, original.recording.numbers[0], nudging
    )
    runs.recordings.pop()
    shaken = _run(
        runs,
        "original, perturbed",
        request.command,
        last,
        replace(plan, nudge=rounding.shake, seed=1),
    )
    plan = replace(plan, passes=theirs.passes, same_start=request.same_start, swaps_axes=True)
    plan.slots = {names[1]: slots[names[0]] for names in pairing.tensors}
    port = _run(runs, "port", request.against, last, plan)

    traces = zip(
        original.steps,
        port.steps,
        [*nudged.steps, *[None] * TRACED_STEPS],
        shaken.steps,
        strict=False,
    )
    steps = [TracedStep(*each, pairing, rounding) for each in traces]
    # The gradients are taken after as many backward passes as the first step has.
    steps[1:] = takewhile(
        lambda step: (step.original.passes, step.port.passes) == (ours.passes, theirs.passes),
        steps[1:],
    )
    recordings = original.recording, port.recording, nudged.recording, shaken.recording
    run = WholeRun(*recordings, (original.rates, port.rates, shaken.rates), rounding, request.rtol)
    verdict = judge_port(steps, run, runs.ignoring)
    if not verdict.problems:
        coverage.require_evidence(verdict, steps, runs.ignoring)
    verdict.notes += coverage.left_out(steps[0])
    if request.same_start:
        verdict.notes.append("The port was given the original's starting weights (--same-start).")
    if request.rtol is not None:
        verdict.notes.append(f"The bound on each loss is {request.rtol:.2g} of it, from --rtol.")
    verdict.notes.append(rounding.origin)
    return verdict, [] if verdict.problems else coverage.covered(verdict, steps, run, runs.ignoring)


def _run(runs: Runs, label: str, command: Command, last: int, plan: TracePlan | None) -> Traced:
    folder = label.replace(",", "").replace(" ", "-")
    recording = runs.run(Job(label, command, folder, Schedule.until(last), trace=plan))
    require_steps(recording)
    return Traced(recording, list(recording.traces), recording.rates)


def _obstacle(run: Traced, side: str) -> str:
    if run.recording.world > 1:
        return f"the {side} runs on {run.recording.world} ranks"
    if not run.steps or not (run.steps[0].obstacle or run.steps[0].passes):
        return f"the hooks saw no model and backward pass in the {side}"
    if run.steps[0].obstacle:
        return f"the {side} {run.steps[0].obstacle}"
    if _elements(run.steps[0], list(run.steps[0].before)) > MAX_ELEMENTS:
        return f"the {side} has more than {MAX_ELEMENTS:,} parameters"
    return ""


def _elements(step: Trace, names: list[str]) -> int:
    return sum(math.prod(step.tensors[name].shape) for name in names)


def _require_room(store: Path, step: Trace, names: list[str], copies: int) -> None:
    doubles = [name for name in names if step.tensors[name].dtype == "float64"]
    needed = 4 * copies * (_elements(step, names) + _elements(step, doubles))
    disk = shutil.disk_usage(store)
    if disk.total and needed > disk.free:  # some file systems report no sizes
        raise CommandError(
            f"The original's gradients need {needed / 1e9:.2g} GB in {store}, which has "
            f"{disk.free / 1e9:.2g} GB free: choose another --out."
        )
