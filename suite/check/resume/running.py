"""Makes the runs that tell whether a trainer resumes, and no more than the verdict needs.

The first run is not interrupted. At the stop, `{dir}` is copied while the trainer stands still, and
the next run resumes from that copy. So the run that saved shows what should follow, with or without
a seed. A run really ends at the stop only for a signal, for a kill during a save, or if the trainer
keeps state where no copy has it.
"""

import math
from dataclasses import replace
from functools import partial

from sameloss.suite.check import repeatability
from sameloss.suite.check.recording import FileEvent, Recording, checkpoints
from sameloss.suite.check.request import FIRST_SAVE_LIMIT, STEPS_PAST_SAVE, Request
from sameloss.suite.check.resume.facts import Facts, gather
from sameloss.suite.check.resume.judging import judge
from sameloss.suite.check.resume.link import Link
from sameloss.suite.check.resume.messages import SAFE_SAVES
from sameloss.suite.check.resume.numbering import first_step
from sameloss.suite.check.runner.launcher import CommandError, Job
from sameloss.suite.check.runner.save_folders import KILLED, RUN, Source
from sameloss.suite.check.runner.schedule import Schedule
from sameloss.suite.check.runner.stepping import points
from sameloss.suite.check.runs import Runs, require_steps
from sameloss.suite.check.verdict import PASS, Finding
from sameloss.suite.results import Result

SAVES_READ = 2  # past each stop, since reading a save takes longer than writing it
STEPS_AFTER_SIGNAL = 2  # those that are left to compare, if the trainer does not end on a signal
# What a resume does that finds state of later steps, outside `{dir}` and so not in the copy.
PAST_THE_STOP = ("skips_steps", "no_step")


class ResumeCheck:
    """Runs the trainer with and without interruptions, and judges that."""

    def __init__(self, runs: Runs) -> None:
        self._runs, request = runs, runs.request
        self._request = request
        self._first = first = self._uninterrupted("uninterrupted", request)
        has_no_stop = first.stop is None and not request.known_stops
        if has_no_stop and not first.halted and (saves := _followed_saves(first)):
            # It has ended before the usual stop, so it is short enough to run again.
            earlier = replace(request, stops=(saves[-1] + 1,))
            self._first = first = self._uninterrupted("repeated", earlier)
        stop, end = first.stop, first.numbers[-1]
        route = request.route(_followed_saves(first), first.epochs, stop)
        stops = request.stops or (route.stops[0], *(n for n in route.stops[1:] if n < end))
        self._route = route._replace(stops=stops, last=end if first.halted else end + 1)

    def verdict(self) -> Result:
        request, first, stop = self._request, self._first, self._route.stops[0]
        if obstacle := repeatability.unusable(first) or self._no_save():
            return judge(request, [Facts([obstacle])])
        chain = self._chain(is_killed=bool(request.signal))
        if chain[-1].has(*PAST_THE_STOP) and not request.signal:
            chain = self._chain(is_killed=True)
        if (verdict := judge(request, chain)).status != PASS or not request.kills:
            return verdict
        kills = 0
        for attempt, point in enumerate(points(first.events if self._route.save else ()), 1):
            if after_kill := self._kill(point, f"{KILLED}-{attempt}", kills + 1):
                if after_kill.status != PASS:
                    return after_kill
                kills += 1
        if not kills:
            chain[-1].found.append(Finding("no_kill", last=first.numbers[-1], after=stop - 1))
        return judge(request, chain, kills)

    def _uninterrupted(self, label: str, request: Request) -> Recording:
        copies_at = None if request.signal else 0
        schedule = Schedule(request.route, copies_at=copies_at, traces=request.kills)
        run = self._runs.run(Job(label, request.command, self._reading(schedule), label))
        require_steps(run, max(request.known_stops, default=None))
        return run

    def _no_save(self) -> Finding | None:
        if (run := self._first).stop is not None or self._request.known_stops:
            return None
        if run.strays:
            return Finding("saves_elsewhere", path=run.strays[0])
        if not run.halted:
            return Finding("ends_unsaved", run=run)
        option = "--steps" if self._request.steps == run.numbers[-1] else "--timeout"
        has_time = run.numbers[-1] >= FIRST_SAVE_LIMIT and not self._request.steps
        return Finding("no_save", run=run, option="--stop-at" if has_time else option)

    def _chain(self, is_killed: bool) -> list[Facts]:
        """Resume once for each stop, each time from the run before, until a resume is not right."""
        request, first, stops = self._request, self._first, self._route.stops
        reference, saver, folder, chain = first, first, first.label, list[Facts]()
        if is_killed:
            job = Job(
                "interrupted", request.command, self._schedule(0, is_killed, first), folder := RUN
            )
            require_steps(saver := self._runs.run(job))
            if obstacle := repeatability.unlike(first, saver):
                return [Facts([obstacle])]
        earlier: list[Recording] = []
        name = "restarted" if is_killed and not request.signal else "resumed"
        for index, stop in enumerate(stops, 1):
            earlier.append(saver if is_killed else saver.up_to(saver.stop or stop))
            label = f"{name} {index}" if stops[1:] else name
            source = Source(saver.label, at_its_stop=not is_killed)
            job = Job(
                label, request.command, self._schedule(index, is_killed, reference), folder, source
            )
            saver, facts = self._resume(job, reference, list(earlier))
            if request.signal and not any(save.step >= stop for save in earlier[-1].saves):
                facts.found.append(Finding("nothing_on_signal", signal=request.signal.name))
            if chain and chain[-1].resume and facts.resume:
                is_the_same = chain[-1].resume.number == facts.resume.number
                facts.found += [Finding("same_checkpoint")] if is_the_same else []
            chain.append(facts)
            if judge(request, [facts]).status != PASS:
                break
            reference = first if is_killed else saver
        return chain

    def _schedule(self, index: int, is_killed: bool, reference: Recording) -> Schedule:
        """Plan the run that goes to the stop of this index, or past the last one to the end."""
        (stops, last, least, *_), signal = self._route, self._request.signal
        last = min(last, reference.numbers[-1]) if reference.halted else last
        if index == len(stops):
            return self._reading(Schedule.until(last, stops, least))
        if not is_killed:
            return self._reading(Schedule.until(last, stops, least, copies_at=index))
        if not signal:
            return self._reading(Schedule.until(stops[index], stops))
        halt = max(stops[index] + 1, (*stops, last)[index + 1] - STEPS_AFTER_SIGNAL)
        return self._reading(Schedule.until(halt, stops, signal=(signal, stops[index])))

    def _resume(
        self, job: Job, reference: Recording, earlier: list[Recording]
    ) -> tuple[Recording, Facts]:
        """Run the job, and again if the verdict on it hangs on what differs anyway."""
        request, first = self._request, self._first
        numbering = partial(first_step, runs=(first, reference), earlier=earlier)
        schedule = replace(job.schedule, first_step=numbering)
        job = replace(job, command=request.resume_with or request.command, schedule=schedule)
        is_other = bool(request.resume_with) and reference.label == first.label
        link = Link(first, reference, earlier, self._runs.run(job), is_other)
        facts = gather(request, link)
        if facts.may_be_noise and judge(request, [facts]).status != PASS:
            schedule = replace(schedule, copies_at=None)
            twin = self._runs.run(replace(job, label=f"{job.label}, again", schedule=schedule))
            facts = gather(request, link._replace(twin=twin))
        return link.run, facts

    def _reading(self, schedule: Schedule) -> Schedule:
        request = self._request
        reads = math.inf if request.thorough else SAVES_READ
        return replace(schedule, reads=reads, may_end=request.kills or bool(request.signal))

    def _kill(self, point: FileEvent, folder: str, number: int) -> Result | None:
        """Kill a fresh run at that point and start it again. Give None if it never got there.

        Each has a folder of its own, whose name may be part of a path on other storage."""
        request, first, save = self._request, self._first, self._route.save
        assert save is not None
        schedule = Schedule.until(
            save + 1, (save,), traces=True, kill=point, may_end=True, logs=first.logs
        )
        killed = self._runs.run(Job(f"killed {number}", request.command, schedule, folder))
        if not killed.killed_at:
            return None
        last = min(save + STEPS_PAST_SAVE, self._route.last)
        schedule = self._reading(Schedule.until(last, self._route.stops))
        job = Job(f"restarted {number}", (), schedule, folder, Source(killed.label))
        try:
            if obstacle := repeatability.unlike(first, killed):
                facts = Facts([obstacle])
            else:
                _, facts = self._resume(job, first.up_to(last), [killed])
        except CommandError as error:
            facts = Facts([Finding("restart_fails", error=error)])
        verdict = judge(request, [facts])
        heading = f"It was killed during the save after step {save}, {killed.killed_at}."
        message = f"{heading}\n{verdict.message}"
        return replace(verdict, message=message, notes=(*verdict.notes, SAFE_SAVES))


def _followed_saves(run: Recording) -> list[int]:
    """The steps of the checkpoints after which the run has made another step."""
    return checkpoints([save for save in run.saves if save.step < run.numbers[-1]])
