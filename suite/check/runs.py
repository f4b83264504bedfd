"""Runs the user's command as often as `check` needs, and turns the verdict into a result."""

import shlex
import shutil
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.common.recording.history import Loading
from sameloss.suite.check import supervisor
from sameloss.suite.check.compare.against import judge_against
from sameloss.suite.check.compare.recording import Recording
from sameloss.suite.check.compare.resume import judge_resume
from sameloss.suite.check.compare.tolerance import CannotTell, measure, span
from sameloss.suite.check.merging import read_recording
from sameloss.suite.check.probe.log import ProbePlan, sources
from sameloss.suite.judge.verdict import Verdict
from sameloss.suite.launch import processes, signals
from sameloss.suite.report import case_folders
from sameloss.suite.results import LOG_LINES_GREEN, LOG_LINES_RED, Curve, Result

Command = tuple[str, ...]
FULL_BYTES = 1 << 14  # a disk with less room than this counts as full


@dataclass(frozen=True)
class Request:
    """What the user asked `sameloss check` to do."""

    command: Command
    stops: tuple[int, ...]  # the steps at which to kill it, ascending; empty with `against`
    steps: int  # the last step of every run
    timeout: float
    rtol: float | None = None
    resume_with: Command = ()
    against: Command = ()

    @property
    def name(self) -> str:
        return "against" if self.against else "resume"

    @property
    def id(self) -> str:
        return f"check.{self.name}"

    @property
    def repeat(self) -> str:
        options = [("--stop-at", stop) for stop in self.stops] + [("--steps", self.steps)]
        words = [str(word) for option in options for word in option]
        words += [] if self.rtol is None else ["--rtol", str(self.rtol)]
        for name, other in (("--resume-with", self.resume_with), ("--against", self.against)):
            words += [name, shlex.join(other)] if other else []
        return shlex.join(["sameloss", "check", *words, "--", *self.command])


class Broken(Exception):
    """The command failed, timed out or did not call the probe correctly."""

    def __init__(self, message: str, status: str = "error") -> None:
        super().__init__(message)
        self.status = status


class Runs:
    """Makes the runs of one check. Each run has its own folder for logs, and the runs that resume
    from one another share a checkpoint folder, the command's `{dir}`."""

    def __init__(self, request: Request, out: Path, say: Callable[[str], None]) -> None:
        self._request, self._say = request, say
        self._folder = out / request.id
        self._recordings: list[Recording] = []
        self._logs: list[Path] = []

    def result(self) -> Result:
        """Run the check. No verdict gives a `skip`. The folders are kept unless it passes."""
        started, request = time.monotonic(), self._request
        case_folders.clear(self._folder)  # an old checkpoint in it would be resumed from
        result = Result(
            request.id, "pass", repeat=request.repeat, family="check", scenario=request.name
        )
        try:
            with signals.allowed():
                verdict = self._against() if request.against else self._resume()
            result = replace(
                result,
                status="fail" if verdict.problems else "pass",
                message="\n".join(verdict.problems) or self._agreement(verdict),
                lost=tuple(verdict.lost),
                notes=tuple(verdict.notes),
                closest=verdict.closest,
                gaps=tuple(verdict.gaps),
            )
        except CannotTell as doubt:
            result = replace(result, status="skip", message=str(doubt))
        except Broken as broken:
            result = replace(result, status=broken.status, message=str(broken))
        except (OSError, ValueError):  # such as from a file that a full disk left empty
            if not self._is_full():
                raise
            result = replace(result, status="error")
        finally:
            with suppress(OSError):
                case_folders.record(self._folder)
        passed = result.status == "pass"
        if not passed and self._is_full():  # then neither the command nor the probe could write
            full = f"No space is left on the device of {self._folder}: choose another --out."
            result = replace(result, status="error", message=f"{full}\n{result.message}".strip())
        lines = LOG_LINES_GREEN if passed else LOG_LINES_RED
        logs = {f"{log.parent.name}/{log.name}": processes.tail(log, lines) for log in self._logs}
        if passed:
            with suppress(UsageError):
                case_folders.clear(self._folder)
        return replace(
            result,
            seconds=round(time.monotonic() - started, 2),
            curves=tuple(Curve.of(run.label, run.history) for run in self._recordings if run.steps),
            logs={name: text for name, text in logs.items() if text},
            folder="" if passed else str(self._folder),
        )

    def _is_full(self) -> bool:
        disk = shutil.disk_usage(self._folder.parent)
        return disk.total > 0 and disk.free < FULL_BYTES  # some file systems report no sizes

    def _baseline(self) -> tuple[Recording, Recording]:
        request = self._request
        reference = self._run("uninterrupted", request.command, "first", request.steps)
        self._require_steps(reference, max(request.stops, default=None))
        twin = self._run("repeated", request.command, "second", request.steps)
        measure(reference, [twin], request.rtol)  # raises now if no verdict is possible
        return reference, twin

    def _resume(self) -> Verdict:
        request = self._request
        reference, twin = self._baseline()
        runs = [self._run("interrupted", request.command, "resumed", request.stops[0])]
        for number, halt in enumerate([*request.stops[1:], request.steps], 1):
            if not runs[-1].halted and len(runs) > 1:
                break  # it ended early, which the verdict will say
            label = f"resumed {number}" if request.stops[1:] else "resumed"
            run = self._run(label, request.resume_with or request.command, "resumed", halt)
            if steps_before := [n for n in reference.numbers if run.steps and n < run.numbers[0]]:
                run.history.loads.append(Loading("its own", steps_before[-1]))
            runs.append(run)
        return judge_resume(reference, twin, runs, request.rtol, bool(request.resume_with))

    def _against(self) -> Verdict:
        reference, twin = self._baseline()
        other = self._run("other command", self._request.against, "other", self._request.steps)
        self._require_steps(other, None)
        return judge_against(reference, twin, other, self._request.rtol)

    def _run(self, label: str, command: Command, dir_name: str, halt: int) -> Recording:
        root = self._folder.absolute()
        plan = ProbePlan(root / f"{len(self._logs) + 1}-{label.replace(' ', '-')}", halt)
        checkpoint_dir = root / case_folders.DIRS / dir_name
        checkpoint_dir.mkdir(parents=True, exist_ok=True)
        self._logs.append(plan.folder / supervisor.LOG)
        try:
            status = supervisor.run(command, checkpoint_dir, plan, self._request.timeout)
        except TimeoutError:
            found = sources(plan.folder)
            late = [source.rank for source in found if not source.halted]
            who = f" on ranks {late}" if len(late) < len(found) else ""
            what = f"reach step {halt}{who}" if found else "call the probe"
            problem = f"did not {what} within {self._request.timeout:g} s (--timeout)"
            raise self._broken(label, problem, "timeout") from None
        if status:
            raise self._broken(label, processes.describe_exit(status))
        try:
            run = read_recording(label, plan.folder, halted=status is None)
        except UsageError as error:
            raise self._broken(label, str(error)) from None
        self._recordings.append(run)
        killed = run.halted and halt != self._request.steps
        self._say(f"{label:<15}{span(run.numbers)}{', killed' * killed}")
        return run

    def _require_steps(self, run: Recording, stop: int | None) -> None:
        if not run.steps:
            problem = "never called the probe: add `probe.step(step, loss=loss)` after each update"
            raise self._broken(run.label, problem)
        if stop is not None and run.numbers[-1] < stop:
            problem = f"ended at step {run.numbers[-1]}, before --stop-at {stop}"
            raise self._broken(run.label, problem)

    def _broken(self, label: str, problem: str, status: str = "error") -> Broken:
        output = textwrap.indent(processes.tail(self._logs[-1], 30), "  ")
        ending = f" Its last output:\n{output}" if output else ""
        return Broken(f"The command ({label}) {problem}.{ending}", status)

    @staticmethod
    def _agreement(verdict: Verdict) -> str:
        steps = " and ".join(span(gaps.steps) for gaps in verdict.gaps)
        if not verdict.closest:
            return f"The same, bit for bit, in {steps}."
        largest = max(max(gaps.gaps) for gaps in verdict.gaps)
        return f"The same within the bound in {steps}: the largest gap is {largest:.2g}."
