"""Makes the runs of `check --against`, and gives its verdict."""

import math
import shutil
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from sameloss.common.wording import abridged
from sameloss.suite.check import repeatability
from sameloss.suite.check.against.bounds import Rounding
from sameloss.suite.check.against.judging import judge_port
from sameloss.suite.check.against.losses import judge_losses
from sameloss.suite.check.against.messages import SIDES
from sameloss.suite.check.against.pairing import Pairing, pair
from sameloss.suite.check.against.places import TracedStep
from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.messages import said
from sameloss.suite.check.probe.trace import Trace, TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Command
from sameloss.suite.check.runner.controller import Schedule
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.check.verdict import CANNOT_TELL, verdict
from sameloss.suite.results import Result

# A warm-up may start at a rate of 0, and momentum and betas first show in the second update.
TRACED_STEPS = 3
MAX_ELEMENTS = 500_000_000  # the store takes 12 bytes for each, and 16 with --same-start


def check_port(runs: Runs) -> Result:
    """Run the original and the port, and compare them layer by layer where that is possible."""
    request = runs.request
    reference = _run(runs, "original", request.command, TracePlan())
    if request.losses_only:
        return _by_losses(runs, reference, "you asked for that (--losses-only)")
    if obstacle := _obstacle(reference, SIDES[0]):
        return _by_losses(runs, reference, obstacle)
    outline = _run(runs, "port, one step", request.against, TracePlan(), reference.numbers[0])
    if obstacle := _obstacle(outline, SIDES[1]):
        return _by_losses(runs, reference, obstacle)
    if not (pairing := pair(reference.traces[0], outline.traces[0])).tensors:
        obstacle = "no tensor of the port has the name or the shape of one of the original"
        return _by_losses(runs, reference, obstacle)
    try:
        return _by_layers(runs, reference, outline, pairing)
    finally:
        shutil.rmtree(runs.scratch / "store", ignore_errors=True)


def _by_losses(runs: Runs, reference: Recording, reason: str) -> Result:
    request = runs.request
    if request.same_start:
        return verdict(CANNOT_TELL, f"--same-start cannot copy the weights: {reason}.")
    twin = _run(runs, "original, repeated", request.command)
    if unrepeatable := repeatability.obstacle(reference, [twin], request.rtol):
        return verdict(CANNOT_TELL, said(unrepeatable))
    port = _run(runs, "port", request.against)
    return judge_losses(request, reference, twin, port, reason)


def _by_layers(runs: Runs, reference: Recording, outline: Recording, pairing: Pairing) -> Result:
    request = runs.request
    ours, theirs = reference.traces[0], outline.traces[0]
    lacking = [name for name in pairing.unpaired[1] if theirs.tensors[name].is_trained]
    if request.same_start and lacking:
        return verdict(
            CANNOT_TELL,
            f"--same-start finds no tensor of the original for {abridged(lacking, 4)}.",
            "Give them the original's names and shapes, or load the weights with `load_portable` "
            "and a mapping.",
        )
    store = runs.scratch / "store"
    store.mkdir(parents=True)
    slots = {names[0]: index for index, names in enumerate(pairing.tensors)}
    _require_room(store, ours, list(slots), TRACED_STEPS + request.same_start)
    plan = TracePlan(TRACED_STEPS, ours.passes, str(store), slots)
    filling = replace(plan, fills_store=True, same_start=request.same_start)
    original = _run(runs, "original, repeated", request.command, filling)
    if unrepeatable := repeatability.obstacle(reference, [original], request.rtol):
        return verdict(CANNOT_TELL, said(unrepeatable))

    rounding = Rounding(repeatability.coarsest_type([reference, outline]))
    finely = replace(plan, steps=1, perturbation=rounding.fine_share)
    fine = _run(runs, "original, one step", request.command, finely, original.numbers[0])
    coarsely = replace(plan, perturbation=rounding.coarse_share, seed=1)
    coarse = _run(runs, "original, perturbed", request.command, coarsely)
    plan = replace(plan, passes=theirs.passes, same_start=request.same_start, swaps_axes=True)
    plan.slots = {names[1]: slots[names[0]] for names in pairing.tensors}
    port = _run(runs, "port", request.against, plan)

    fines = [*fine.traces, *[None] * TRACED_STEPS]
    traces = zip(original.traces, port.traces, fines, coarse.traces, strict=False)
    steps = [TracedStep(*each, pairing, rounding) for each in traces]
    # The gradients are taken after as many backward passes as the first step has.
    steps[1:] = takewhile(
        lambda step: (step.original.passes, step.port.passes) == (ours.passes, theirs.passes),
        steps[1:],
    )
    run = WholeRun(original, port, fine, coarse, rounding, request.rtol, runs.ignoring)
    result, notes = judge_port(steps, run), []
    if request.same_start:
        notes.append("The port was given the original's starting weights (--same-start).")
    if request.rtol is not None:
        notes.append(f"The bound on each loss is {request.rtol:.2g} of it, from --rtol.")
    return replace(result, notes=(*result.notes, *notes, rounding.origin))


def _run(
    runs: Runs, label: str, command: Command, plan: TracePlan | None = None, only: int | None = None
) -> Recording:
    """Make a run to the last step, or one of `only` the first, which the report leaves out."""
    last = runs.request.route().last if only is None else only
    require_steps(recording := runs.run(Job(label, command, Schedule.until(last), trace=plan)))
    if only is not None:
        runs.recordings.pop()
    return recording


def _obstacle(run: Recording, side: str) -> str:
    if run.world > 1:
        return f"the {side} runs on {run.world} ranks"
    if not run.traces or not (run.traces[0].obstacle or run.traces[0].passes):
        return f"the hooks saw no model and backward pass in the {side}"
    if run.traces[0].obstacle:
        return f"the {side} {run.traces[0].obstacle}"
    if _elements(run.traces[0], list(run.traces[0].before)) > MAX_ELEMENTS:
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
