"""The files that a run leaves in its output folder."""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sameloss.common.errors import UsageError
from sameloss.common.locking import locking
from sameloss.suite.report.results import Run

DEFAULT_OUT = Path("results")
PAGE = "report.html"


@contextmanager
def claimed(out: Path | None) -> Iterator[Path]:
    """An output folder that no other run is using: `out`, or `results`, `results-2` and so on."""
    for number in itertools.count(1):
        folder = out or Path(f"{DEFAULT_OUT}{f'-{number}' * (number > 1)}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            reason = "it is a file" if folder.is_file() else error.strerror
            raise UsageError(f"cannot write to {folder} ({reason}): choose another --out") from None
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write to {folder}: choose another --out")
        with locking(folder) as ours:
            if ours:
                yield folder
                return
        if out:
            raise UsageError(f"another run is writing to {out}: choose another --out")


def write_outputs(run: Run, folder: Path) -> None:
    # Imported here, so that they do not hold up the start of a run.
    from sameloss.suite.report import junit, markdown, page

    folder.mkdir(parents=True, exist_ok=True)
    run.write(folder)
    junit.write_junit(run, folder / "junit")
    (folder / PAGE).write_text(page.render(run), encoding="utf-8")
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(markdown.summary(run))
        except OSError as error:  # as in a container that has the variable but not the file
            print(
                f"sameloss: cannot write the summary to {path}: {error.strerror}", file=sys.stderr
            )
