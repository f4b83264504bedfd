"""One output folder for all the processes of a test run, such as pytest-xdist's workers.

Each adds its part to `results.json` in turn. A worker is listed as unfinished until it has done
so, which leaves the run red if it dies.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import sameloss
from sameloss.common.errors import UsageError, require
from sameloss.common.locking import locking
from sameloss.suite.report import outputs
from sameloss.suite.report.merge import merge
from sameloss.suite.report.ownership import JUNIT
from sameloss.suite.report.reading import read_run
from sameloss.suite.results import Run

WORKERS = "sameloss.workers."


class SharedFolder:
    """One process's access to the folder. `test_run` is an id that all the processes share, and
    `worker` is None if there is only one process."""

    def __init__(self, folder: Path, test_run: str, worker: str | None) -> None:
        self._folder, self._test_run = folder.absolute(), test_run  # a test may change directory
        self._own = [WORKERS + worker] if worker else []
        self._expected: list[str] = []
        self._presence, self._joined = ExitStack(), False

    def expect(self, cases: Sequence[str]) -> None:
        """Write reports that list these cases as unfinished."""
        part = Run({"sameloss": sameloss.__version__}, unfinished=[*self._own, *cases])
        outputs.make(self._folder)
        self._require_free(part, cases)
        with self._turn():
            if not self._joined:
                self._join()
            self._expected = part.unfinished
            if not self._so_far():
                outputs.withdraw(self._folder)
            outputs.write_for_now(self._with(part), self._folder)

    def leave(self, part: Run, rest_was_skipped: bool) -> str:
        """Add this process's results. Returns what went wrong, if anything."""
        if not self._joined:
            return ""
        try:
            with self._turn():
                self._presence.close()
                run = self._with(replace(part, unfinished=self._expected))
                left = [name for name in run.unfinished if name not in self._own]
                run.unfinished = [] if rest_was_skipped else left
                with locking(self._folder) as last:
                    if last:
                        return outputs.finish(run, self._folder)
                outputs.write_reports(run, self._folder)
        except UsageError as error:
            return str(error)
        return ""

    def _join(self) -> None:
        with locking(self._folder) as alone:
            among_own = alone or self._so_far() or not any((self._folder / JUNIT).iterdir())
        free = among_own and self._presence.enter_context(locking(self._folder, shared=True))
        require(free, f"{outputs.busy(self._folder)}: choose another SAMELOSS_OUT")
        self._joined = True

    def _require_free(self, part: Run, cases: Sequence[str]) -> None:
        reason = outputs.obstacle(self._folder, part, cases)
        require(not reason, f"{reason}: choose another SAMELOSS_OUT")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Take turns by locking `junit/`. The folder's own lock shows who is still running."""
        outputs.make(self._folder / JUNIT)
        with locking(self._folder / JUNIT, wait=True):
            yield

    def _so_far(self) -> Run | None:
        with suppress(UsageError):
            if (run := read_run(self._folder)).test_run == self._test_run:
                return run
        return None

    def _with(self, part: Run) -> Run:
        so_far = self._so_far()
        return replace(merge([so_far, part] if so_far else [part]), test_run=self._test_run)
