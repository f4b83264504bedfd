"""The exit statuses of `--bisect`, which `git bisect run` reads."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from sameloss.common.errors import BuildError

if TYPE_CHECKING:
    from sameloss.suite.results import Run

GOOD, BAD, UNTESTABLE = 0, 1, 125
STOP = 128  # git takes the usual 2 for a bad commit, so a typo would blame the first one
_NO_IMPORT = re.compile(r"rank \d+: (Import|ModuleNotFound|Syntax|Indentation)Error: ")


def status_of(run: Run, broken: Collection[str]) -> int:
    """Print and return the verdict. `broken` has the errors of frameworks that do not import."""
    from sameloss.suite.launch.shortage import HEADING

    untested = {
        result.id
        for result in run.results
        if result.status == "skip"
        or (result.status == "error" and result.message in broken)
        or (result.status == "error" and (HEADING in result.message))
        or (result.status == "error" and _NO_IMPORT.search(result.message))
    }
    bad = [r.id for r in run.results if (r.red or r.status == "known") and r.id not in untested]
    if run.unfinished:
        return STOP
    if bad:
        status, verdict = BAD, f"bad, by {bad[0]}"
    elif untested or not run.results:
        status, verdict = UNTESTABLE, f"untestable, since {min(untested, default='no case')}"
        verdict += " cannot run" if untested else " ran"
    else:
        status, verdict = GOOD, "good"
    print(f"For git bisect: {verdict}")
    return status


def status_after(error: Exception) -> int:
    return UNTESTABLE if isinstance(error, BuildError) else STOP
