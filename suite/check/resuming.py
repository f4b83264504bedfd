"""The runs that tell whether a trainer resumes: stops, signals, and kills during a save."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sameloss.suite.check.compare.course import StartedOver
from sameloss.suite.check.compare.coverage import covered
from sameloss.suite.check.compare.placement import place
from sameloss.suite.check.compare.resume import ResumeVerdict, judge_resume
from sameloss.suite.check.compare.tolerance import CannotTell, measure
from sameloss.suite.check.recording import FileEvent, Recording, checkpoints
from sameloss.suite.check.request import STEPS_PAST_SAVE
from sameloss.suite.check.runner.controller import Schedule
from sameloss.suite.check.runner.folders import KILLED
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runner.stepping import points
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.judge.verdict import Verdict

SAVES_READ = 2  # past each stop, since reading a save takes longer than writing it
STEPS_AFTER_SIGNAL = 2  # those that are left to compare, if the trainer does not end on a signal


class ResumeCheck:
    def __init__(self, runs: Runs) -> None:
        self._runs, request = runs, runs.request
        self._request, stops = request, request.route().stops
        searching = request.kills or request.signal
        schedule = Schedule(
            lambda saves, epochs: request.route(saves, epochs).last,
            detailed=math.inf if searching else stops[-1] + 1,
        )
        schedule = self._reading(schedule)
        self._reference = reference = runs.run(
            Job("uninterrupted", request.command, "first", schedule)
        )
        require_steps(reference, stops[-1])
        saves = checkpoints([save for save in reference.saves if save.step < reference.numbers[-1]])
        route = request.route(saves, reference.epochs)
        last = (
            reference.numbers[-1]
            if reference.halted
            else max(route.last, reference.numbers[-1] + 1)
        )
        own = [stop for stop in route.stops if stop < reference.numbers[-1]]
        self._route = route._replace(stops=request.stops or tuple(own) or stops, last=last)
        self._logs = reference.logs
        trace = route.save if request.kills else None
        schedule = self._reading(Schedule.until(last, trace=trace, logs=self._logs))
        self._twin = runs.run(Job("repeated", request.command, "second", schedule))
        self._events = self._twin.events
        measure(reference, [self._twin], request.rtol)  # raises now if no verdict is possible

    def verdict(self) -> tuple[Verdict, list[str]]:
        """With the lines that a pass says."""
        request, chain = self._request, self._chain()
        verdict = self._judge(self._reference, self._twin, chain)
        if request.signal and not any(s.step >= self._route.stops[0] for s in chain[0].saves):
            verdict.notes.append(f"It saved nothing on {request.signal.name}.")
        kills = 0
        chosen = points(self._events) if request.kills and not verdict.problems else []
        for attempt, point in enumerate(chosen, 1):
            if (after_kill := self._kill(point, attempt, kills + 1)) is None:
                continue
            if after_kill.problems:
                return after_kill, []
            kills += 1
        if request.kills and not kills and not verdict.problems:
            raise CannotTell(
                f"It resumes, but no kill could be made in a save. Up to step "
                f"{self._reference.numbers[-1]}, no process of this machine saved to {{dir}} after "
                f"step {self._route.stops[0] - 1} and then made another step.\nSave more often, "
                "choose an earlier --stop-at, or raise --steps."
            )
        return verdict, [] if verdict.problems else covered(verdict, kills, request.thorough)

    def _judge(
        self, reference: Recording, twin: Recording, runs: list[Recording], may_doubt: bool = True
    ) -> ResumeVerdict:
        request = self._request
        other_command = bool(request.resume_with)
        return judge_resume(
            reference, twin, runs, request.rtol, other_command, may_doubt, request.losses_only
        )

    def _chain(self) -> list[Recording]:
        request, (stops, last, _) = self._request, self._route
        chain: list[Recording] = []
        for index, (stop, then) in enumerate(
            zip([*stops, last], [*stops[1:], last, 0], strict=True)
        ):
            if chain[1:] and not (chain[-1].halted and chain[-1].steps):
                break  # it ended early, which the verdict will say
            schedule = (
                Schedule.until(stop, detailed=stop, stop=stop) if then else Schedule.until(stop)
            )
            if then and request.signal:
                halt = max(stop + 1, then - STEPS_AFTER_SIGNAL)
                schedule = Schedule.until(halt, detailed=halt, signal=(request.signal, stop))
            if index:
                label = f"resumed {index}" if stops[1:] else "resumed"
                chain.append(self._resume(label, "resumed", schedule, chain))
            else:
                chain.append(
                    self._runs.run(Job("interrupted", request.command, "resumed", schedule))
                )
                require_steps(chain[0])
        return chain

    def _resume(
        self, label: str, name: str, schedule: Schedule, chain: Sequence[Recording]
    ) -> Recording:
        placing = partial(place, reference=self._reference, earlier=list(chain))
        schedule = replace(self._reading(schedule), place=placing)
        command = self._request.resume_with or self._request.command
        return self._runs.run(Job(label, command, name, schedule))

    def _reading(self, schedule: Schedule) -> Schedule:
        most = math.inf if self._request.thorough else SAVES_READ
        return replace(schedule, read_past=self._request.route().stops, most_saves=most)

    def _kill(self, point: FileEvent, attempt: int, number: int) -> Verdict | None:
        """Kill a fresh run at that point and start it again. Give None if it never got there."""
        runs, request, save = self._runs, self._request, self._route.save
        assert save is not None
        name = f"{KILLED}-{attempt}"  # a new name, since it may be part of a path on other storage
        schedule = Schedule.until(
            save + 1, detailed=save + 1, trace=save, kill=point, logs=self._logs
        )
        killed = runs.run(Job(f"killed {number}", request.command, name, schedule))
        if not killed.killed_at:
            return None
        heading = f"It was killed during the save after step {save}, {killed.killed_at}."
        last = min(save + STEPS_PAST_SAVE, self._route.last)
        reference, twin = (each.up_to(last) for each in (self._reference, self._twin))
        try:
            run = self._resume(f"restarted {number}", name, Schedule.until(last), [killed])
            verdict: Verdict = self._judge(reference, twin, [killed, run], may_doubt=False)
        except CommandError as error:
            verdict = Verdict([str(error)])
        except StartedOver:
            verdict = Verdict(["The restart started over: it went on from no earlier checkpoint."])
        if verdict.problems:
            verdict.problems.insert(0, heading)
            verdict.notes.append(
                "Write each checkpoint under a name that a restart does not look for, rename it "
                "when it is whole, and only then delete the one before."
            )
        return verdict
