"""Makes one run of the command, and turns what it did into a recording."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.check.probe.log import ProbePlan
from sameloss.suite.check.probe.trace import TracePlan
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Command, Request
from sameloss.suite.check.runner import command, traces
from sameloss.suite.check.runner.controller import Controller, Surroundings
from sameloss.suite.check.runner.file_kinds import FileKind, kind_of_file
from sameloss.suite.check.runner.guard.caches import is_cached
from sameloss.suite.check.runner.guard.watching import Guard, made_files
from sameloss.suite.check.runner.save_folders import Folders, Source, slug
from sameloss.suite.check.runner.schedule import Schedule
from sameloss.suite.launch import processes, shortage

OUTPUT_LINES = 30
SEARCH_SHARE = 0.8  # of --timeout, in which a run may look for a save or for an epoch's end
SEARCHED_LINES = 300  # a launcher prints a good deal after a rank's error
BRIDGE_HINT = "It seems to need a GPU. To run it on a machine that has none, pass --cpu-bridge."
NO_STEP = (
    "made no step that the hooks could see (a backward pass and then an optimizer's update, in "
    "Torch or Paddle), and never called the probe: add `probe.step(step, loss=loss)` after each "
    "update"
)


@dataclass(frozen=True)
class Job:
    """One start of a command."""

    label: str
    command: Command
    schedule: Schedule
    folder: str = ""  # jobs with the same name get the same path as `{dir}`
    source: Source | None = None  # without one, `{dir}` is empty
    channel: str | None = None  # None until it is known whether the command calls the probe
    trace: TracePlan | None = None


Launch = Callable[[Job], Recording]


class CommandError(Exception):
    """The command failed, timed out or did not call the probe correctly."""

    def __init__(self, message: str, status: str = "error") -> None:
        super().__init__(message)
        self.status = status

    @staticmethod
    def of(label: str, problem: str, output: str, status: str = "error") -> "CommandError":
        lines = "".join(f"\n  {line}".rstrip(" ") for line in output.splitlines())
        ending = f" Its last output:{lines}" if output else ""
        return CommandError(f"The command ({label}) {problem}.{ending}", status)


class Launcher:
    """Gives each run a folder for its logs, a `{dir}` and a guard."""

    def __init__(self, request: Request, folders: Folders, say: Callable[[str, str], None]) -> None:
        self._request, self._folders, self._say = request, folders, say
        self.logs: list[Path] = []

    def launch(self, job: Job) -> Recording:
        """Run the job. Raises CommandError, or HarmPrevented if the guard has stopped it."""
        request, top = self._request, self._folders.root.parent
        folder = top / f"{len(self.logs) + 1}-{slug(job.label)}"
        checkpoint_dir = self._folders.use(job.label, job.folder or job.label, job.source)
        folder.mkdir(parents=True)
        self.logs.append(folder / command.LOG)
        if job.trace:
            traces.write_plan(folder, job.trace)
        plan = ProbePlan(
            folder,
            job.channel,
            two_commands=bool(request.against),
            is_traced=bool(job.trace),
            cpu_bridge=request.cpu_bridge,
            places_shards=bool(request.resume_with),
        )
        say, seconds = partial(self._say, job.label), SEARCH_SHARE * request.timeout
        outside = Surroundings(self._folders.keep_the_stop, self.strays, say, seconds)
        controller = Controller(plan, checkpoint_dir, job.schedule, outside)
        guard = Guard([top], self._folders.journal) if request.guard else None
        try:
            with shortage.named(folder, Path(tempfile.gettempdir())):
                status = command.run(job.command, controller, guard, request.timeout)
        except command.HarmPrevented as reason:
            raise command.HarmPrevented(f"The command ({job.label}) {reason}.") from None
        except TimeoutError:
            raise self._error(job, self._lateness(controller.lagging), "timeout") from None
        if status and not controller.signalled:
            raise self._error(job, processes.describe_exit(status))
        try:
            run = controller.recording(job.label, was_killed=status is None)
        except UsageError as error:
            raise self._error(job, str(error)) from None
        if job.trace:
            run = traces.with_traces(run, folder, job.trace)
        return replace(run, output=processes.tail(self.logs[-1], OUTPUT_LINES))

    def strays(self) -> list[Path]:
        """List the files of tensors that the runs have left outside `{dir}`."""
        return [
            path
            for path in made_files(self._folders.journal)
            if kind_of_file(path) is FileKind.TENSORS
            and not is_cached(path, os.environ, Path.cwd())
        ]

    def _lateness(self, lagging: list[int] | None) -> str:
        limit = f"within {self._request.timeout:g} s (--timeout)"
        if lagging is None:
            return f"{NO_STEP}. It had none {limit}"
        return f"did not reach its last step{f' on ranks {lagging}' if lagging else ''} {limit}"

    def _error(self, job: Job, problem: str, status: str = "error") -> CommandError:
        output = processes.tail(self.logs[-1], OUTPUT_LINES)
        error = CommandError.of(job.label, problem, output, status)
        ending = "" if self._request.cpu_bridge else processes.tail(self.logs[-1], SEARCHED_LINES)
        if any(backend_for(name).needs_bridge(ending) for name in FRAMEWORKS):
            return CommandError(f"{error}\n{BRIDGE_HINT}", status)
        return error
