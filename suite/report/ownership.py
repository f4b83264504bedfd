"""Which files in an output folder sameloss wrote.

Files are recognised by their contents. That works for earlier releases too, and it protects a
user's file that has the same name as a report.
"""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from sameloss.common.drafts import LEFTOVERS
from sameloss.suite.results import NAME

PAGE, JUNIT = "report.html", "junit"
SIGNATURE = b"<!-- Written by sameloss, whose next run here replaces it. -->\n"
MAX_RESULTS_BYTES, HEAD_BYTES = 1 << 28, 1 << 16


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def foreign_report(folder: Path, junit_names: Iterable[str]) -> Path | None:
    """Find a path that is not ours, and that the reports would replace or write through."""
    tests: dict[Path, Callable[[Path], bool]] = {
        folder / NAME: _is_our_results,
        folder / PAGE: _is_our_page,
        folder / JUNIT: is_real_folder,
        **{folder / JUNIT / name: _is_our_junit for name in junit_names},
    }
    return next(
        (path for path, ours in tests.items() if os.path.lexists(path) and not ours(path)), None
    )


def own_reports(folder: Path) -> list[Path]:
    """List our reports, `results.json` first. `foreign_report` must have found nothing."""
    found = [path for path in (folder / NAME, folder / PAGE) if path.exists()]
    found += filter(_is_our_junit, folder.glob(f"{JUNIT}/TEST-*.xml"))
    return [*found, *folder.glob(LEFTOVERS), *folder.glob(f"{JUNIT}/{LEFTOVERS}")]


def _is_our_results(path: Path) -> bool:
    try:
        document = json.loads(_head(path, MAX_RESULTS_BYTES))
    except (ValueError, RecursionError):
        return False
    keys = {"format", "environment", "results", "shard", "unfinished"}
    return isinstance(document, dict) and keys <= document.keys()


def _is_our_page(path: Path) -> bool:
    head = _head(path)
    return " · sameloss</title>".encode() in head and b"Content-Security-Policy" in head


def _is_our_junit(path: Path) -> bool:
    head, name = _head(path), os.fsencode(path.stem.removeprefix("TEST-"))
    # Version 0.1.0 wrote no signature, but its version, or transport "none" if interrupted early.
    signs = (SIGNATURE, b'<property name="sameloss" ', b'<property name="transport" value="none"')
    return b'<testsuite name="%s"' % name in head and any(sign in head for sign in signs)


def _head(path: Path, size: int = HEAD_BYTES) -> bytes:
    try:
        if path.is_symlink() or not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(min(size, path.stat().st_size))
    except OSError:
        return b""
