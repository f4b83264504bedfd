"""Runs one check, and turns its verdict into a result."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.common.wording import abridged
from sameloss.suite.check.against.running import check_port
from sameloss.suite.check.baseline.running import check_baseline, record
from sameloss.suite.check.probe import bridging
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.request import Request
from sameloss.suite.check.resume.running import ResumeCheck
from sameloss.suite.check.runner.command import HarmPrevented
from sameloss.suite.check.runner.launcher import CommandError, Launcher
from sameloss.suite.check.runner.save_folders import Folders
from sameloss.suite.check.runs import Runs
from sameloss.suite.check.verdict import verdict
from sameloss.suite.launch import processes, shortage, signals
from sameloss.suite.report import case_folders
from sameloss.suite.results import LOG_LINES_GREEN, LOG_LINES_RED, Curve, Result


def check(request: Request, out: Path, say: Callable[[str], None]) -> Result:
    """Check the command, with its files under `out`. They are kept unless it passes."""
    started, folder = time.monotonic(), out / request.id
    case_folders.clear(folder)  # an old checkpoint in it would be resumed from
    folders = Folders(folder.absolute() / case_folders.DIRS, request.folder, request.guard)

    def line(label: str, text: str) -> None:
        say(f"{label:<{20 if request.traces else 14}} {text}")

    launcher = Launcher(request, folders, line)
    try:
        with folders.borrowed(), signals.allowed():
            result = judged(Runs(request, launcher.launch, folders.root, line))
    except (OSError, ValueError):  # such as from a file that a full disk left empty
        if not shortage.is_full(out):
            raise
        result = verdict("error")
    finally:
        with suppress(OSError):
            case_folders.record(folder)
    passed, notes = result.status == "pass", result.notes
    if not passed and shortage.is_full(out):  # then neither the command nor the probe could write
        full = f"No space is left on the device of {folder}: choose another --out."
        result = replace(result, status="error", message=f"{full}\n{result.message}".strip())
    elif strays := launcher.strays():
        notes += (f"The command has left tensors outside {{dir}}: {abridged(strays)}.",)
    bridged = bridging.read(log.parent for log in launcher.logs)
    if request.cpu_bridge:
        notes += (_on_the_bridge(bridged),)
    count = LOG_LINES_GREEN if passed else LOG_LINES_RED
    logs = {f"{log.parent.name}/{log.name}": processes.tail(log, count) for log in launcher.logs}
    if passed:
        with suppress(UsageError):
            case_folders.clear(folder)
    return replace(
        result,
        id=request.id,
        family="check",
        scenario=request.name,
        repeat=request.repeat,
        seconds=round(time.monotonic() - started, 2),
        notes=notes,
        transport=bridged.transport,
        unproven=bridged.unproven,
        logs={name: text for name, text in logs.items() if text},
        folder="" if passed else str(folder),
    )


def judged(runs: Runs) -> Result:
    """Make the runs that the request needs, and give their verdict. "Cannot tell" is a `skip`."""
    try:
        result = _verdict(runs)
    except CommandError as error:
        result = verdict(error.status, str(error))
    except HarmPrevented as reason:
        result = verdict("error", str(reason))
    return replace(
        result,
        notes=(*result.notes, *(runs.ignoring.notes() if runs.recordings else ())),
        curves=tuple(_curve(run, runs.recordings[0]) for run in runs.recordings if run.steps),
    )


def _verdict(runs: Runs) -> Result:
    request = runs.request
    if request.record:
        return record(runs, request.record)
    if request.baseline:
        return check_baseline(runs, request.baseline)
    return check_port(runs) if request.against else ResumeCheck(runs).verdict()


def _on_the_bridge(bridged: bridging.Bridged) -> str:
    if not bridged.transport:
        return "--cpu-bridge changed nothing: no process used Paddle without a device."
    parts = "".join(f"\n  {each}" for each in bridged.unproven)
    return f"It ran over {bridged.transport}, which leaves unproven:{parts}"


def _curve(run: Recording, reference: Recording) -> Curve:
    loads = []
    if run.label.startswith(("resumed", "restarted")):
        loads = [number for number in reference.numbers if number < run.numbers[0]][-1:]
    losses, saves = (step.loss for step in run.steps), (save.step for save in run.saves)
    return Curve(run.label, tuple(run.numbers), tuple(losses), tuple(saves), tuple(loads))
