"""The runs of one check: it launches each, keeps its recording, and prints a line on it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sameloss.suite.check.ignoring import RESERVED, Ignoring
from sameloss.suite.check.messages import span
from sameloss.suite.check.probe.log import HOOKS, PROBE
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Command, Request
from sameloss.suite.check.runner.launcher import NO_STEP, CommandError, Job, Launch


class Runs:
    """Makes a check's runs, all through `launch`, so that stored recordings can stand in."""

    def __init__(
        self, request: Request, launch: Launch, scratch: Path, say: Callable[[str, str], None]
    ) -> None:
        self.request, self.scratch = request, scratch
        self._launch, self._say = launch, say
        self.recordings: list[Recording] = []
        self.ignoring = Ignoring(request.ignore, RESERVED if request.traces else ())
        self._channels: dict[Command, str] = {}

    def run(self, job: Job) -> Recording:
        """Launch the job, and leave out of its recording what `--ignore` names."""
        request, channel = self.request, self._channels.get(job.command)
        if job.command == request.resume_with and self._channels.get(request.command) == HOOKS:
            channel = HOOKS  # it must stop at the very step, so it cannot wait for a probe
        run = self._launch(replace(job, channel=channel))
        run = self.ignoring.applied(run) if request.ignore and not request.traces else run
        self.recordings.append(run)
        if run.steps and job.command not in self._channels:
            self._channels[job.command] = run.channel
            if not channel:
                self._say("found", _found(run))
        self._say(job.label, span(run.numbers) + self._ending(run))
        return run

    def _ending(self, run: Recording) -> str:
        if run.killed_at:
            return f", killed {run.killed_at}"
        if run.signalled is not None and self.request.signal:
            return f", sent {self.request.signal.name}"
        if run.stop is not None and not self.request.signal:
            return f", with {{dir}} copied after step {run.stop}"
        return ""


def require_steps(run: Recording, stop: int | None = None) -> None:
    """Raise CommandError unless the run has made steps, up to `stop` if that is given."""
    if not run.steps:
        raise CommandError.of(run.label, NO_STEP, run.output)
    if stop is not None and run.numbers[-1] < stop:
        problem = f"ended at step {run.numbers[-1]}, before --stop-at {stop}"
        raise CommandError.of(run.label, problem, run.output)


def _found(run: Recording) -> str:
    objects = next(iter(run.first.values())).found
    ranks = f", on {len(run.ranks)} ranks" if run.ranks[1:] else ""
    how = "the probe" if run.channel == PROBE else "a loss for each backward pass"
    return f"{', '.join([*objects, how])}{ranks}"
