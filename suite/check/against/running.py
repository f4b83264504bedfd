"""Makes the runs of `check --against`, and gives its verdict."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from sameloss.common.checkpoint.mapping.files import load_mapping
from sameloss.common.errors import UsageError
from sameloss.common.wording import abridged
from sameloss.suite.check import repeatability
from sameloss.suite.check.against import coverage, messages
from sameloss.suite.check.against.arrangements import GUESSES
from sameloss.suite.check.against.bounds import Rounding, coarsest_rounding
from sameloss.suite.check.against.judging import Walk, judge_port, suspect_step
from sameloss.suite.check.against.linking import Linking, Side, link
from sameloss.suite.check.against.losses import judge_losses
from sameloss.suite.check.against.patterns import SIDES
from sameloss.suite.check.against.places import TracedStep
from sameloss.suite.check.against.whole_run import WholeRun
from sameloss.suite.check.messages import said
from sameloss.suite.check.probe.exchange import OUTLINES, START
from sameloss.suite.check.probe.trace import Trace, TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Command
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runner.schedule import Schedule
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.check.verdict import CANNOT_TELL, verdict
from sameloss.suite.results import Result

# A warm-up may start at a rate of 0, and momentum and betas first show in the second update.
TRACED_STEPS = 3
LATER_STEPS = 2  # a loss may differ through its own step, or through the gradients of the last


def check_port(runs: Runs) -> Result:
    """Run the original and the port, and compare them layer by layer where that is possible."""
    store = runs.scratch / "store"
    try:
        return _checked(runs, store)
    finally:
        shutil.rmtree(store, ignore_errors=True)


def _checked(runs: Runs, store: Path) -> Result:
    request = runs.request
    plan = TracePlan(is_outline=True, store="" if request.losses_only else str(store))
    reference = _run(runs, "original", request.command, plan)
    if request.losses_only:
        return _by_losses(runs, reference, "you asked for that (--losses-only)")
    if obstacle := obstacle_in(reference, SIDES[0]):
        return _by_losses(runs, reference, obstacle)
    plan = replace(plan, original=reference.traces[0])
    outline = _run(runs, "port, one step", request.against, plan, reference.numbers[0])
    shutil.rmtree(store / OUTLINES, ignore_errors=True)
    if obstacle := obstacle_in(outline, SIDES[1]):
        return _by_losses(runs, reference, obstacle)
    linkings = _linkings(runs, reference.traces[0], outline.traces[0])
    if not linkings[0].pairing.tensors:
        obstacle = "no tensor of the port has the name or the shape of one of the original"
        return _by_losses(runs, reference, obstacle)
    if request.same_start and (lacking := linkings[0].lacking):
        return verdict(
            CANNOT_TELL,
            f"--same-start finds no tensor of the original for {abridged(lacking, 4)}.",
            "Say which they are with --mapping, or start both from the same weights.",
        )
    return _Comparison(runs, store, reference, outline).verdict(linkings)


def _linkings(runs: Runs, ours: Trace, theirs: Trace) -> list[Linking]:
    """Link the two under each guess that makes a difference. Only given weights can test one."""
    request, found = runs.request, list[Linking]()
    try:
        rules = load_mapping(request.mapping)
        for guess in GUESSES:
            linking = link(ours, theirs, rules, request.same_start, guess)
            found += [] if any(linking.port == each.port for each in found) else [linking]
            if not (request.same_start and linking.pairing.guessed):
                break
    except UsageError as error:
        raise CommandError(f"The mapping {request.mapping} does not fit: {error}.") from None
    return found


@dataclass
class _Comparison:
    runs: Runs
    store: Path
    reference: Recording
    outline: Recording

    def verdict(self, linkings: list[Linking]) -> Result:
        request, ours = self.runs.request, linkings[0].original
        self.store.mkdir(parents=True, exist_ok=True)
        _require_room(self.store, ours, TRACED_STEPS + request.same_start)
        plan = TracePlan(TRACED_STEPS, evaluates=True)
        filling = replace(plan, fills_store=True, same_start=request.same_start)
        original = self._original("original, repeated", ours, filling)
        if unrepeatable := repeatability.obstacle(self.reference, [original], request.rtol):
            return verdict(CANNOT_TELL, said(unrepeatable))
        rounding = self._rounding
        finely = TracePlan(perturbation=rounding.fine_share)
        fine = self._original("original, one step", ours, finely, original.numbers[0])
        coarse = self._original("original, perturbed", ours, self._coarsely(plan))

        tried: list[tuple[Walk, Linking, list[TracedStep]]] = []
        for number, linking in enumerate(linkings, 1):
            port = self._port(f"port, try {number}" if tried else "port", linking.port, plan)
            steps = self._steps(linking, original, port, coarse, fine)
            run = WholeRun(original, port, fine, coarse, rounding, request.rtol, self.runs.ignoring)
            tried.append((Walk(run).through(steps), linking, steps))
            if not (request.same_start and tried[-1][0].doubted):
                break
        is_doubted = request.same_start and bool(tried[-1][0].doubted)
        walk, linking, steps = tried[0 if is_doubted else -1]
        while not steps[-1].unshared and (suspect := suspect_step(walk)) is not None:
            if walk.through(self._later_steps(linking, suspect)).reached < suspect:
                walk.missed = suspect
            if walk.missed is not None or not walk.run.is_split:
                break

        evaluations = (each.evaluation for each in (original, walk.run.port, coarse))
        a, b, c = evaluations
        evaluation = TracedStep(a, b, None, c, linking.pairing, rounding) if a and b and c else None
        result, notes = judge_port(steps, walk, evaluation), []
        if is_doubted:
            result = messages.unconfirmed(result, walk.doubted)
        if request.same_start:
            notes.append("The port was given the original's starting weights (--same-start).")
        types = [coarsest_rounding(each).dtype for each in (self.reference, self.outline)]
        if types[0] != types[1]:
            side = SIDES[types.index(rounding.dtype)]
            notes.append(f"Only the {side} computes or reduces in {rounding.dtype}.")
        if request.rtol is not None:
            notes.append(f"The bound on each loss is {request.rtol:.2g} of it, from --rtol.")
        return replace(result, notes=(*result.notes, *notes, rounding.origin))

    def _later_steps(self, linking: Linking, last: int) -> list[TracedStep]:
        """Trace the steps up to `last`. Each starts from the original's weights, in all runs."""
        for folder in set(self.store.iterdir()) - {self.store / f"{START}-0"}:
            shutil.rmtree(folder)
        plan = TracePlan(LATER_STEPS, last - self.reference.numbers[0] - LATER_STEPS + 1)
        if plan.first < 1:
            plan = TracePlan(1, 1)
        ours, filling = linking.original, replace(plan, fills_store=True)
        original = self._original(f"original, step {last}", ours, filling, last)
        coarse = self._original(f"perturbed, step {last}", ours, self._coarsely(plan), last)
        own = last - self.reference.numbers[0] + self.outline.numbers[0]
        port = self._port(f"port, step {last}", linking.port, plan, own)
        return self._steps(linking, original, port, coarse)

    def _steps(
        self,
        linking: Linking,
        original: Recording,
        port: Recording,
        coarse: Recording,
        fine: Recording | None = None,
    ) -> list[TracedStep]:
        fines = [*(fine.traces if fine else ()), *[None] * TRACED_STEPS]
        traces = zip(original.traces, port.traces, fines, coarse.traces, strict=False)
        steps = [TracedStep(*each, linking.pairing, self._rounding) for each in traces]
        if coverage.unseen_gradients(*self._outlines):  # the two then drift apart from step 2 on
            return steps[:1]
        kept: list[TracedStep] = []
        for step in steps:
            sides = zip(self._outlines, (step.original, step.port), strict=True)
            is_miscounted = any(
                counted_passes(first) not in (0, own.passes) for first, own in sides
            )
            # A later step starts from one replica's weights, and the original's from its own.
            if (step.original.index and is_miscounted) or (step.original.reached and step.unshared):
                break
            kept.append(step)
            if step.unshared:
                break
        return kept

    def _original(
        self, label: str, side: Side, plan: TracePlan, only: int | None = None
    ) -> Recording:
        return self._traced(label, self.runs.request.command, self._outlines[0], side, plan, only)

    def _port(self, label: str, side: Side, plan: TracePlan, only: int | None = None) -> Recording:
        request = self.runs.request
        plan = replace(plan, same_start=request.same_start, swaps_axes=True)
        return self._traced(label, request.against, self._outlines[1], side, plan, only)

    def _traced(
        self,
        label: str,
        command: Command,
        outline: Trace,
        side: Side,
        plan: TracePlan,
        only: int | None,
    ) -> Recording:
        splits = {(len(each.ranks), each.passes) for each in self._outlines}
        plan = replace(
            plan,
            pools=len(splits) > 1 or len(outline.ranks) > 1,
            passes=counted_passes(outline),
            store=str(self.store),
            links=side.links,
            prefixes=[each.prefix for each in outline.ranks],
        )
        run = _run(self.runs, label, command, plan, only)
        if not run.traces or run.traces[0].obstacle:
            raise CommandError.of(label, "did not repeat the steps of its first run", run.output)
        traces = tuple(replace(each, tensors=side.tensors) for each in run.traces)
        evaluation = run.evaluation and replace(run.evaluation, tensors=side.tensors)
        return replace(run, traces=traces, evaluation=evaluation)

    def _coarsely(self, plan: TracePlan) -> TracePlan:
        return replace(plan, perturbation=self._rounding.coarse_share, seed=1)

    @property
    def _outlines(self) -> tuple[Trace, Trace]:
        return self.reference.traces[0], self.outline.traces[0]

    @property
    def _rounding(self) -> Rounding:
        return coarsest_rounding(self.reference, self.outline)


def _by_losses(runs: Runs, reference: Recording, reason: str) -> Result:
    request = runs.request
    if request.same_start:
        return verdict(CANNOT_TELL, f"--same-start cannot copy the weights: {reason}.")
    twin = _run(runs, "original, repeated", request.command)
    if unrepeatable := repeatability.obstacle(reference, [twin], request.rtol):
        return verdict(CANNOT_TELL, said(unrepeatable))
    port = _run(runs, "port", request.against)
    return judge_losses(request, reference, twin, port, reason)


def _run(
    runs: Runs, label: str, command: Command, plan: TracePlan | None = None, only: int | None = None
) -> Recording:
    """Make a run to the last step, or `only` to that one, which the report leaves out."""
    last = runs.request.route().last if only is None else only
    require_steps(recording := runs.run(Job(label, command, Schedule.until(last), trace=plan)))
    if only is not None:
        runs.recordings.pop()
    return recording


def counted_passes(outline: Trace) -> int:
    """After how many backward passes the gradients are whole, or 0 if an optimizer shows that."""
    return 0 if outline.is_stepped or outline.ranks[1:] else outline.passes


def obstacle_in(run: Recording, side: str) -> str:
    if not run.traces or not (run.traces[0].obstacle or run.traces[0].passes):
        return f"the hooks saw no model and backward pass in the {side}"
    return f"the {side} {run.traces[0].obstacle}" if run.traces[0].obstacle else ""


def _require_room(store: Path, side: Side, copies: int) -> None:
    tensors = (each for name, each in side.tensors.items() if name == each.first_name)
    needed = copies * sum(math.prod(t.shape) * (8 if t.dtype == "float64" else 4) for t in tensors)
    disk = shutil.disk_usage(store)
    if disk.total and needed > disk.free:  # some file systems report no sizes
        raise CommandError(
            f"The original's gradients need {needed / 1e9:.2g} GB in {store}, which has "
            f"{disk.free / 1e9:.2g} GB free: choose another --out."
        )
