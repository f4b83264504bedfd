"""Makes the runs that tell whether a trainer resumes: stops, signals, and kills during a save."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sameloss.suite.check import repeatability
from sameloss.suite.check.recording import FileEvent, Recording, checkpoints
from sameloss.suite.check.request import STEPS_PAST_SAVE
from sameloss.suite.check.resume.facts import Facts, gather
from sameloss.suite.check.resume.judging import judge
from sameloss.suite.check.resume.messages import SAFE_SAVES
from sameloss.suite.check.resume.numbering import first_step
from sameloss.suite.check.runner.controller import Schedule
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runner.save_folders import KILLED
from sameloss.suite.check.runner.stepping import points
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.check.verdict import PASS, Finding
from sameloss.suite.results import Result

SAVES_READ = 2  # past each stop, since reading a save takes longer than writing it
STEPS_AFTER_SIGNAL = 2  # those that are left to compare, if the trainer does not end on a signal


class ResumeCheck:
    """Runs the trainer with and without interruptions, and judges that."""

    def __init__(self, runs: Runs) -> None:
        self._runs, request = runs, runs.request
        self._request, stops = request, request.route().stops
        schedule = Schedule(
            lambda saves, epochs: request.route(saves, epochs).last,
            detailed=math.inf if request.kills or request.signal else stops[-1] + 1,
        )
        reference = self._run("uninterrupted", "first", self._reading(schedule))
        require_steps(reference, stops[-1])
        end = reference.numbers[-1]
        saves = checkpoints([save for save in reference.saves if save.step < end])
        route = request.route(saves, reference.epochs)
        last = end if reference.halted else max(route.last, end + 1)
        own = tuple(stop for stop in route.stops if stop < end)
        self._route = route._replace(stops=request.stops or own or stops, last=last)
        traced = route.save if request.kills else None
        schedule = self._reading(Schedule.until(last, trace=traced, logs=reference.logs))
        self._reference = reference
        self._twin = self._run("repeated", "second", schedule)

    def verdict(self) -> Result:
        request, reference, stop = self._request, self._reference, self._route.stops[0]
        if obstacle := repeatability.obstacle(reference, [self._twin], request.rtol):
            return judge(request, Facts([obstacle]))
        chain = self._chain()
        facts = gather(request, reference, self._twin, chain)
        if request.signal and not any(save.step >= stop for save in chain[0].saves):
            facts.found.append(Finding("nothing_on_signal", signal=request.signal.name))
        verdict = judge(request, facts)
        if not request.kills or verdict.status != PASS:
            return verdict
        kills = 0
        for attempt, point in enumerate(points(self._twin.events), 1):
            if after_kill := self._kill(point, f"{KILLED}-{attempt}", kills + 1):
                if after_kill.status != PASS:
                    return after_kill
                kills += 1
        if not kills:
            facts.found.append(Finding("no_kill", last=reference.numbers[-1], after=stop - 1))
        return judge(request, facts, kills)

    def _chain(self) -> list[Recording]:
        request, (stops, last, _) = self._request, self._route
        chain: list[Recording] = []
        for stop, then in zip([*stops, last], [*stops[1:], last, 0], strict=True):
            if chain[1:] and not (chain[-1].halted and chain[-1].steps):
                break  # it ended early, which the verdict will say
            schedule = (
                Schedule.until(stop, detailed=stop, stop=stop) if then else Schedule.until(stop)
            )
            if then and request.signal:
                halt = max(stop + 1, then - STEPS_AFTER_SIGNAL)
                schedule = Schedule.until(halt, detailed=halt, signal=(request.signal, stop))
            if chain:
                label = f"resumed {len(chain)}" if stops[1:] else "resumed"
                chain.append(self._resume(label, "resumed", schedule, chain))
            else:
                chain.append(self._run("interrupted", "resumed", schedule))
                require_steps(chain[0])
        return chain

    def _run(self, label: str, folder: str, schedule: Schedule) -> Recording:
        return self._runs.run(Job(label, self._request.command, schedule, folder))

    def _resume(
        self, label: str, folder: str, schedule: Schedule, chain: Sequence[Recording]
    ) -> Recording:
        numbering = partial(first_step, reference=self._reference, earlier=list(chain))
        schedule = replace(self._reading(schedule), first_step=numbering)
        command = self._request.resume_with or self._request.command
        return self._runs.run(Job(label, command, schedule, folder))

    def _reading(self, schedule: Schedule) -> Schedule:
        most = math.inf if self._request.thorough else SAVES_READ
        return replace(schedule, read_past=self._request.route().stops, most_saves=most)

    def _kill(self, point: FileEvent, folder: str, number: int) -> Result | None:
        """Kill a fresh run at that point and start it again. Give None if it never got there.

        Each has a folder of its own, whose name may be part of a path on other storage."""
        request, save, logs = self._request, self._route.save, self._reference.logs
        assert save is not None
        schedule = Schedule.until(save + 1, detailed=save + 1, trace=save, kill=point, logs=logs)
        killed = self._run(f"killed {number}", folder, schedule)
        if not killed.killed_at:
            return None
        last = min(save + STEPS_PAST_SAVE, self._route.last)
        try:
            run = self._resume(f"restarted {number}", folder, Schedule.until(last), [killed])
            facts = gather(
                request, self._reference.up_to(last), self._twin.up_to(last), [killed, run]
            )
        except CommandError as error:
            facts = Facts([Finding("restart_fails", error=error)])
        verdict = judge(request, facts)
        heading = f"It was killed during the save after step {save}, {killed.killed_at}."
        message = f"{heading}\n{verdict.message}"
        return replace(verdict, message=message, notes=(*verdict.notes, SAFE_SAVES))
