"""What is kept of a case's phases: the ends of their logs, and for a failure all their files."""

import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.suite.launch import processes
from sameloss.suite.launch.pool import PhaseResult
from sameloss.suite.report import case_folders
from sameloss.suite.results import LOG_LINES_GREEN, LOG_LINES_RED, Result

TRANSIENT = shutil.ignore_patterns(
    "rendezvous", "deadline", "plan.pickle", "*.end", "*.exit", "*.pid"
)


def with_logs(result: Result, phase_results: Sequence[PhaseResult]) -> Result:
    logs = {
        f"{name}/{log.name}": text
        for name, source in _named(phase_results)
        for log in sorted(source.glob("*.log"), key=lambda log: (len(log.name), log))
        if (text := processes.tail(log, LOG_LINES_RED if result.red else LOG_LINES_GREEN))
    }
    return replace(result, logs=logs)


def keep(result: Result, phase_results: Sequence[PhaseResult], out: Path, always: bool) -> Result:
    """Copy a case's files to `out` if it failed, or `always`. Raises UsageError if they cannot be
    copied, and then leaves none of them."""
    folder = out / result.id
    case_folders.clear(folder)  # an earlier run's
    if not result.red and not always:
        return result
    try:
        for name, source in _named(phase_results):
            shutil.copytree(source, folder / name, symlinks=True, ignore=TRANSIENT)
        case_folders.record(folder)
    except OSError as error:
        case_folders.clear(folder)
        # For all the files that fail, `copytree` raises one error that has only their texts.
        reason = re.search(r"\[Errno \d+\] ([\w /-]+)", str(error))
        raise UsageError(f"cannot write {folder}: {reason[1] if reason else error}") from None
    return replace(result, folder=f"{folder}/")


def _named(phase_results: Sequence[PhaseResult]) -> Iterator[tuple[str, Path]]:
    for number, each in enumerate(phase_results, 1):
        if each.folder.exists():
            yield f"{number}-{each.phase.label.replace(' ', '-')}", each.folder
