"""Makes the runs of one check, and keeps what they recorded and printed."""

import os
import textwrap
from collections.abc import Callable
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.suite.check import supervisor
from sameloss.suite.check.compare.ignoring import Ignoring
from sameloss.suite.check.compare.recording import Recording
from sameloss.suite.check.compare.tolerance import span
from sameloss.suite.check.file_kinds import FileKind, kind_of_file
from sameloss.suite.check.folders import Folders
from sameloss.suite.check.guard.caches import is_cached
from sameloss.suite.check.guard.watching import Guard, made_files
from sameloss.suite.check.pilot import Course, Pilot
from sameloss.suite.check.probe.log import HOOKS, PROBE, ProbePlan
from sameloss.suite.check.request import Command, Request
from sameloss.suite.launch import processes

NO_STEP = (
    "made no step that the hooks could see (a backward pass and then an optimizer's update, in "
    "Torch or Paddle), and never called the probe: add `probe.step(step, loss=loss)` after each "
    "update"
)


class Broken(Exception):
    """The command failed, timed out or did not call the probe correctly."""

    def __init__(self, message: str, status: str = "error") -> None:
        super().__init__(message)
        self.status = status


class Harmful(Exception):
    """The command was stopped before it could harm a file. That ends the check."""


class Runs:
    """Each run has its own folder for logs. The runs that resume from one another share a
    checkpoint folder, the command's `{dir}`."""

    def __init__(self, request: Request, folders: Folders, say: Callable[[str], None]) -> None:
        self.request, self.folders, self.say = request, folders, say
        self.folder, self._journal = folders.root.parent, folders.root / "made.json"
        self.recordings: list[Recording] = []
        self.logs: list[Path] = []
        self.pilots: list[Pilot] = []
        self.ignoring = Ignoring(request.ignore)
        self._width = 21 if request.against else 15  # of the labels
        self._channels: dict[Command, str] = {}

    def dir(self, name: str) -> Path:
        return self.folders.root / name

    def run(
        self,
        label: str,
        command: Command,
        dir_name: str,
        course: Course,
        killed: bool = False,
        trace: str = "",
    ) -> Recording:
        """`killed` says that it is meant to end before the last step."""
        request = self.request
        channel = self._channels.get(command)
        if command == request.resume_with and self._channels[request.command] == HOOKS:
            channel = HOOKS  # it must stop at the very step, so it cannot wait for a probe
        folder = self.folder / f"{len(self.logs) + 1}-{folder_name(label)}"
        plan = ProbePlan(folder, channel, bool(request.resume_with or request.against), trace)
        checkpoint_dir = self.folders.use(dir_name)
        guard = Guard([self.folder, checkpoint_dir], self._journal) if request.guard else None
        self.logs.append(folder / supervisor.LOG)
        self.pilots.append(pilot := Pilot(plan, checkpoint_dir, course))
        try:
            status = supervisor.run(command, pilot, guard, request.timeout)
        except supervisor.Refused as refusal:
            raise Harmful(f"The command ({label}) {refusal}.") from None
        except TimeoutError:
            limit = f"within {request.timeout:g} s (--timeout)"
            if (late := pilot.lagging) is None:
                raise self.broken(label, f"{NO_STEP}. It had none {limit}", "timeout") from None
            who = f" on ranks {late}" if late else ""
            raise self.broken(
                label, f"did not reach its last step{who} {limit}", "timeout"
            ) from None
        if status and not pilot.signalled:
            raise self.broken(label, processes.describe_exit(status))
        try:
            run = pilot.recording(label, halted=status is None or bool(pilot.signalled))
        except UsageError as error:
            raise self.broken(label, str(error)) from None
        run = run.without(self.ignoring) if request.ignore and not request.against else run
        self.recordings.append(run)
        if run.steps and command not in self._channels:
            self._channels[command] = run.channel
            if not channel:
                self.say(f"{'found':<{self._width}}{_found(run)}")
        ending = self._ending(pilot, status) if killed and run.halted else ""
        self.say(f"{label:<{self._width}}{span(run.numbers)}{ending}")
        return run

    def strays(self) -> list[Path]:
        """List the files of tensors that the runs have left outside `{dir}`."""
        made = made_files(self._journal)
        return [
            path
            for path in made
            if kind_of_file(path) is FileKind.TENSORS
            and not is_cached(path, os.environ, Path.cwd())
        ]

    def require_steps(self, run: Recording, stop: int | None = None) -> None:
        if not run.steps:
            raise self.broken(run.label, NO_STEP)
        if stop is not None and run.numbers[-1] < stop:
            raise self.broken(
                run.label, f"ended at step {run.numbers[-1]}, before --stop-at {stop}"
            )

    def broken(self, label: str, problem: str, status: str = "error") -> Broken:
        output = textwrap.indent(processes.tail(self.logs[-1], 30), "  ")
        ending = f" Its last output:\n{output}" if output else ""
        return Broken(f"The command ({label}) {problem}.{ending}", status)

    def _ending(self, pilot: Pilot, status: int | None) -> str:
        if pilot.killed_in_save:
            return f", killed {pilot.events[-1]}"
        if pilot.signalled and self.request.signal:
            return (
                f", sent {self.request.signal.name}, then {'killed' if status is None else 'ended'}"
            )
        return ", killed"


def folder_name(label: str) -> str:
    return "-".join(label.replace(",", "").split())


def _found(run: Recording) -> str:
    objects = next(iter(run.first.values())).found
    ranks = f", on {len(run.ranks)} ranks" if run.ranks[1:] else ""
    how = "the probe" if run.channel == PROBE else "a loss for each backward pass"
    return f"{', '.join([*objects, how])}{ranks}"
