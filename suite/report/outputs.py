"""The files that a run leaves in its output folder."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sameloss.common.drafts import write_whole
from sameloss.common.errors import UsageError, require
from sameloss.common.locking import locking
from sameloss.suite.report import case_folders, junit, markdown, page
from sameloss.suite.report.ownership import JUNIT, PAGE, foreign_report, own_reports
from sameloss.suite.report.streams import complain
from sameloss.suite.results import NAME, Run

DEFAULT_OUT = Path("results")


@contextmanager
def claimed(out: Path | None, run: Run, cases: Sequence[str] = ()) -> Iterator[Path]:
    """Lock and yield a folder for the reports of `run` and the files of `cases`. It is `out`, or
    else the first free one of `results`, `results-2` and so on."""
    first_reason = ""
    for folder in [out] if out else _default_folders():
        if not (reason := _no_folder(folder)):
            make(folder)
            with locking(folder) as ours:
                reason = obstacle(folder, run, cases) if ours else busy(folder)
                if not reason:
                    if first_reason:
                        complain(f"{first_reason}, so the results go to {folder}")
                    yield folder
                    return
        first_reason = first_reason or reason
    raise UsageError(f"{first_reason}: choose another --out")


def folder_for_failures(cases: Sequence[str]) -> Path:
    """Choose a folder for failed cases' files when no reports are wanted. It is not created."""
    first_reason = ""
    for folder in _default_folders():
        if not (reason := _no_folder(folder) or obstacle(folder, None, cases)):
            break
        first_reason = first_reason or reason
    if first_reason:
        complain(f"{first_reason}, so the files of red cases go to {folder}")
    return folder


def make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = _no_folder(folder) or f"cannot write to {folder} ({error.strerror})"
        raise UsageError(f"{reason}: choose another --out") from None
    require(os.access(folder, os.W_OK), f"cannot write to {folder}: choose another --out")


def busy(folder: Path) -> str:
    return f"another run is writing to {folder}"


def obstacle(folder: Path, run: Run | None, cases: Sequence[str] = ()) -> str:
    """Why the reports of `run`, or the files of `cases`, may not go there."""
    found = [foreign_report(folder, junit.file_names(run))] if run else []
    found += [case_folders.foreign_file(folder / case) for case in cases]
    return next((f"sameloss did not write {path}" for path in found if path), "")


def withdraw(folder: Path) -> None:
    """Remove an earlier run's reports from a claimed folder. That works on a full disk, too."""
    for path in own_reports(folder):
        path.unlink()


def begin(run: Run, folder: Path) -> None:
    """Write reports that say "unfinished", which stay if the process dies before its end."""
    withdraw(folder)
    write_for_now(run, folder)


def write_for_now(run: Run, folder: Path) -> None:
    try:
        write_reports(run, folder)
    except UsageError as error:  # the verdict is still worth having, and room may yet be made
        complain(f"{error}. Going on, to try again at the end")


def finish(run: Run, folder: Path) -> str:
    """Write the reports and the summary. Return any error, to be shown with the verdict."""
    trouble = ""
    try:
        write_reports(run, folder)
    except UsageError as error:
        trouble = str(error)
    append_summary(run, trouble)
    return trouble


def write_reports(run: Run, folder: Path) -> None:
    """Write all the reports, or none of them."""
    reason = obstacle(folder, run)
    require(not reason, f"{reason}: choose another --out")
    files = {folder / JUNIT / name: xml for name, xml in junit.render(run).items()}
    files |= {folder / PAGE: page.render(run).encode(), folder / NAME: run.encoded()}
    try:
        (folder / JUNIT).mkdir(parents=True, exist_ok=True)
        stale = set(own_reports(folder)) - set(files)
        write_whole(files)
        for path in stale:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None


def append_summary(run: Run, trouble: str = "") -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(markdown.summary(run, trouble))
        except OSError as error:  # as in a container that has the variable but not the file
            complain(f"cannot write the summary to {path}: {error.strerror}")


def _default_folders() -> Iterator[Path]:
    yield DEFAULT_OUT
    yield from (Path(f"{DEFAULT_OUT}-{number}") for number in itertools.count(2))


def _no_folder(path: Path) -> str:
    if os.path.lexists(path) and not path.is_dir():
        return f"cannot write to {path} (it is {'a file' if path.exists() else 'a broken link'})"
    return ""
