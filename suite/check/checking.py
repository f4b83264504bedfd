"""Runs one check, and turns its verdict into a result."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.common.recording.history import History, Loading
from sameloss.suite.check.compare.recording import Recording
from sameloss.suite.check.compare.tolerance import CannotTell
from sameloss.suite.check.folders import Folders
from sameloss.suite.check.port.running import check_port
from sameloss.suite.check.request import Request
from sameloss.suite.check.resuming import ResumeCheck
from sameloss.suite.check.runs import Broken, Harmful, Runs
from sameloss.suite.launch import processes, signals
from sameloss.suite.report import case_folders
from sameloss.suite.results import LOG_LINES_GREEN, LOG_LINES_RED, Curve, Result

FULL_BYTES = 1 << 14  # a disk with less room than this counts as full


def check(request: Request, out: Path, say: Callable[[str], None]) -> Result:
    """No verdict gives a `skip`. The folders are kept unless it passes."""
    started, folder = time.monotonic(), out / request.id
    case_folders.clear(folder)  # an old checkpoint in it would be resumed from
    result = Result(
        request.id, "pass", repeat=request.repeat, family="check", scenario=request.name
    )
    folders = Folders(folder.absolute() / case_folders.DIRS, request.folder)
    runs = Runs(request, folders, say)
    try:
        with folders.borrowed(), signals.allowed():
            verdict, lines = check_port(runs) if request.against else ResumeCheck(runs).verdict()
        result = replace(
            result,
            status="fail" if verdict.problems else "pass",
            message="\n".join(verdict.problems or lines),
            lost=tuple(verdict.lost),
            notes=tuple(verdict.notes),
            closest=verdict.closest,
            gaps=tuple(verdict.gaps),
            layers=tuple(verdict.layers),
            differences=tuple(verdict.differences),
        )
    except CannotTell as doubt:
        result = replace(result, status="skip", message=str(doubt), differences=doubt.differences)
    except Broken as broken:
        result = replace(result, status=broken.status, message=str(broken))
    except Harmful as harmful:
        result = replace(result, status="error", message=str(harmful))
    except (OSError, ValueError):  # such as from a file that a full disk left empty
        if not _is_full(out):
            raise
        result = replace(result, status="error")
    finally:
        with suppress(OSError):
            case_folders.record(folder)
    passed = result.status == "pass"
    if not passed and _is_full(out):  # then neither the command nor the probe could write
        full = f"No space is left on the device of {folder}: choose another --out."
        result = replace(result, status="error", message=f"{full}\n{result.message}".strip())
    count = LOG_LINES_GREEN if passed else LOG_LINES_RED
    logs = {f"{log.parent.name}/{log.name}": processes.tail(log, count) for log in runs.logs}
    notes = [*result.notes, *(runs.ignoring.notes() if runs.recordings else ())]
    if strays := runs.strays():
        more = f" and {len(strays) - 1} more" if strays[1:] else ""
        notes.append(
            f"The command has written tensors outside {{dir}}, which stay: {strays[0]}{more}."
        )
    if passed:
        with suppress(UsageError):
            case_folders.clear(folder)
    return replace(
        result,
        seconds=round(time.monotonic() - started, 2),
        notes=tuple(notes),
        curves=tuple(_curve(run, runs.recordings[0]) for run in runs.recordings if run.steps),
        logs={name: text for name, text in logs.items() if text},
        folder="" if passed else str(folder),
    )


def _curve(run: Recording, reference: Recording) -> Curve:
    history = History(run.steps, saves=[save.step for save in run.saves])
    if run.label.startswith(("resumed", "restarted")):
        done = [number for number in reference.numbers if number < run.numbers[0]]
        history.loads = [Loading("its own", number) for number in done[-1:]]
    return Curve.of(run.label, history)


def _is_full(folder: Path) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.total > 0 and disk.free < FULL_BYTES  # some file systems report no sizes
