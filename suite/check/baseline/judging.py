"""Decides whether a run is identical to a baseline, differs by rounding only, or has changed."""

from dataclasses import replace

from sameloss.suite.check.against import judging
from sameloss.suite.check.against.bounds import Rounding
from sameloss.suite.check.against.judging import Walk
from sameloss.suite.check.against.pairing import pair
from sameloss.suite.check.against.places import BATCH, START, UPDATE, Place
from sameloss.suite.check.baseline import environments, hashes, messages
from sameloss.suite.check.baseline.comparing import StoredRun, StoredStep, fitted
from sameloss.suite.check.baseline.contents import Baseline
from sameloss.suite.check.ignoring import Ignoring
from sameloss.suite.check.probe.trace import Trace
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Request
from sameloss.suite.check.verdict import CANNOT_TELL, FAIL, PASS, verdict
from sameloss.suite.results import Difference, Result


class Judge:
    """`original` is the baseline as a recording, and `new` the run that is compared with it."""

    def __init__(
        self,
        baseline: Baseline,
        original: Recording,
        new: Recording,
        request: Request,
        ignoring: Ignoring,
    ) -> None:
        self._baseline, self._request = baseline, request
        rounding, model = Rounding(baseline.dtype), baseline.model
        pairing = pair(_in_use(original.traces[0]), _in_use(new.traces[0]))
        self._run = StoredRun(
            original, new, original, original, rounding, request.rtol, ignoring, baseline
        )
        self._steps = [
            StoredStep(ours, fitted(ours, theirs, pairing), None, ours, pairing, rounding, model)
            for ours, theirs in zip(original.traces, new.traces, strict=False)
        ]
        self._environment = environments.differing(baseline, new)

    def verdict(self) -> Result:
        if not self._steps[0].pairing.tensors:
            result = verdict(CANNOT_TELL, messages.ANOTHER_MODEL)
        else:
            walk = self._walk()
            result = messages.reworded(judging.judge_port(self._steps, walk, None))
            result = result if walk.problem or walk.unread else self._agreement(result, walk)
        differing = [*self._environment, *environments.differing_settings(self._steps[0])]
        return replace(result, notes=(*messages.differences(differing), *result.notes))

    def by_bounds(self) -> Result:
        """Give the verdict that the run would get if its bits were not the recorded ones."""
        return messages.reworded(judging.judge_port(self._steps, self._walk(), None))

    def _walk(self) -> Walk:
        """Each step starts from the run's own updates, so a setting of those must not be left for
        later: it would be blamed on a layer of the next step."""
        walk = Walk(self._run)
        for count, step in enumerate(self._steps, 1):
            if problem := walk.through([step]).problem:
                assert walk.place
                problem = self._explained(problem, step, walk.place, walk.reached)
            walk.problem = problem or judging.unfelt(self._steps[:count], self._run)
            if walk.problem:
                break
        walk.problem = walk.problem or self._later(walk.reached)
        walk.problem = walk.problem and messages.changed(walk.problem)
        walk.unread = walk.unread and messages.changed(walk.unread)
        return walk

    def _explained(self, problem: Result, step: StoredStep, place: Place, number: int) -> Result:
        """Say whether what the step was given is not what was recorded."""
        if place.stage in (START, BATCH):
            return messages.added(problem, messages.NOT_RECORDED[place.stage])
        if place.stage == UPDATE:
            return problem
        generators = hashes.of_generators([*self._run.port.entries.values()][step.original.index])
        are_masks_recorded = generators == step.stored.generators
        if problem.status == CANNOT_TELL:  # both draw random numbers there
            # Another version or processor may make other numbers from the same state.
            problem = messages.of_masks(problem, are_masks_recorded and not self._environment)
        elif step.original.draws and step.port.draws and not are_masks_recorded:
            problem = messages.added(problem, messages.OTHER_GENERATORS)
        if self._run.shared_inputs[number] < len(self._baseline.steps[step.original.index].batch):
            problem = messages.added(problem, messages.OTHER_BITS)
        is_fresh = not step.original.index or number in self._run.same_starts
        return problem if is_fresh else messages.added(problem, messages.OWN_UPDATES)

    def _later(self, reached: int) -> Result | None:
        """Find the first difference in the batches, the learning rates and the losses."""
        found = judging.other_causes(self._run)
        for number, place in self._run.losses.items():
            if place.differs:
                found.append((number, self._loss(place.difference(number), reached)))
                break
        return min(found, key=lambda each: each[0])[1] if found else None

    def _loss(self, loss: Difference, reached: int) -> Result:
        if loss.step <= reached:  # the walk has passed over it, since its gradients agree
            return messages.unrelated_losses(loss, reached)
        return messages.later_loss(loss, reached, loss.step in self._run.same_starts)

    def _agreement(self, result: Result, walk: Walk) -> Result:
        """Give the verdict where no place differs by more than its bound."""
        if result.status == FAIL:  # one of the two lacks a step
            return messages.changed(result)
        steps = zip(self._baseline.steps, hashes.of_steps(self._run.port), strict=False)
        unequal = [ours.number for ours, theirs in steps if (ours.start, ours.loss) != theirs]
        moved = (place.difference(number) for number, place in walk.agreeing if place.gap)
        first = next(moved, None)
        numbers = self._run.original.numbers
        if not self._baseline.end or self._baseline.end != hashes.of_end(self._run.port):
            unequal.append(numbers[-1])
        if not (unequal or first or walk.rearranged):
            return replace(result, status=PASS, message=messages.identical(numbers), notes=())
        if result.status != PASS:
            return result
        result = messages.rounding_only(result, first, unequal, self._baseline.is_repeatable)
        return messages.inexact(result) if self._request.exact else result


def _in_use(trace: Trace) -> Trace:
    """Leave out what a stage builds and never uses, which could take another tensor's place."""
    used = {each.first_name for each in trace.tensors.values() if not each.is_idle}
    return replace(trace, tensors={n: t for n, t in trace.tensors.items() if t.first_name in used})
