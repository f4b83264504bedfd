"""What is kept of a case's phases: the ends of their logs, and for a failure all their files."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sameloss.suite.launch import processes
from sameloss.suite.launch.pool import Ran
from sameloss.suite.report.results import Result

LOG_LINES_GREEN, LOG_LINES_RED = 5, 200
TRANSIENT = shutil.ignore_patterns(
    "rendezvous", "deadline", "job.pickle", "*.end", "*.exit", "*.pid"
)


def keep(result: Result, runs: Sequence[Ran], out: Path | None, always: bool) -> Result:
    logs = {
        f"{name}/{log.name}": text
        for name, source in _named(runs)
        for log in sorted(source.glob("*.log"), key=lambda log: (len(log.name), log))
        if (text := processes.tail(log, LOG_LINES_RED if result.red else LOG_LINES_GREEN))
    }
    result = replace(result, logs=logs)
    if out is None:
        return result
    folder = out / result.id
    shutil.rmtree(folder, ignore_errors=True)  # an earlier run's
    if not result.red and not always:
        return result
    for name, source in _named(runs):
        shutil.copytree(source, folder / name, symlinks=True, ignore=TRANSIENT)
    return replace(result, folder=f"{folder}/")


def _named(runs: Sequence[Ran]) -> Iterator[tuple[str, Path]]:
    for number, ran in enumerate(runs, 1):
        if ran.folder.exists():
            yield f"{number}-{ran.phase.label.replace(' ', '-')}", ran.folder
