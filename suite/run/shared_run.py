"""The one runner behind all the scenario tests of a process, under unittest or pytest."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from sameloss.common.errors import UsageError
from sameloss.common.spec.scenario import Case
from sameloss.suite.launch import signals
from sameloss.suite.report.streams import complain
from sameloss.suite.results import Result, Run
from sameloss.suite.run.under_pytest import Watcher
from sameloss.suite.settings import Settings

if TYPE_CHECKING:
    from sameloss.suite.report.sharing import SharedFolder
    from sameloss.suite.run.runner import Runner


class SharedRun:
    """Runs the cases for the test methods. The first test starts the phases of every loaded test,
    so they overlap and are shared as under `sameloss run`. A pytest-xdist worker loads all tests
    but runs only some, so it starts each case when its turn comes."""

    def __init__(self) -> None:
        # A worker's child process inherits its variables, so also look for xdist's connection.
        has_link = "execnet" in sys.modules  # noqa: TID251
        self._worker = os.environ.get("PYTEST_XDIST_WORKER") if has_link else None
        self._runner: Runner | None = None
        self._folder: SharedFolder | None = None
        self._run = Run({})
        self._refusal = ""
        self._announced = self._interrupted = False
        self._pytest: Watcher | None = None
        self.outcome: object = None  # unittest's `TestResult`

    def meet_pytest(self) -> None:
        """Join the pytest session that is loading the tests, if there is one."""
        self._pytest = self._pytest or Watcher.attach()

    def announce(self) -> None:
        """Register as tests are loaded, since a worker may die before its first case."""
        if self._announced:
            return
        self._announced = True
        self.meet_pytest()  # a conftest.py may have defined the tests before there was a session
        if self._worker:
            with suppress(UsageError):  # its first case raises this again, and reports it
                self._expect(Settings.from_environment(), [])

    def result(self, case: Case, loaded: Sequence[Case]) -> Result:
        try:
            result = self._result(case, loaded)
        except KeyboardInterrupt:
            self._interrupted = True
            if self._folder:  # so that the test runner gets to its exit, where we write
                _ignore_signals()
            raise
        except (UsageError, OSError) as error:
            result = Result.of(case, "error", message=str(error))
        except BaseException as error:  # such as a plugin's timeout
            self._run.results.append(Result.of(case, "error", message=repr(error)))
            raise
        self._run.results.append(result)
        return result

    def _result(self, case: Case, loaded: Sequence[Case]) -> Result:
        if self._pytest:  # pytest also loads the tests that it then deselects
            loaded = [] if self._runner else list(self._pytest.selected().values())
        if not self._runner and not self._refusal:
            try:
                self._open([case, *loaded])
            except UsageError as error:
                self._refusal = str(error)
        if self._refusal or not self._runner:
            raise UsageError(self._refusal)
        for each in [case] if self._worker else [case, *loaded]:
            self._runner.start(each)
        return self._runner.result(case)

    def _open(self, cases: list[Case]) -> None:
        from sameloss.suite.report.outputs import folder_for_failures
        from sameloss.suite.run.runner import Runner

        settings, ids = Settings.from_environment(), list(dict.fromkeys(case.id for case in cases))
        self._expect(settings, ids)
        packages = {package for case in cases for package in case.packages}
        self._runner = Runner(settings, sorted(packages), settings.out or folder_for_failures(ids))
        self._close_at_exit()
        self._run.environment = self._runner.environment()
        self._runner.require_what_was_asked_for()

    def _expect(self, settings: Settings, ids: list[str]) -> None:
        if not settings.out:
            return
        from sameloss.suite.report.sharing import SharedFolder

        if not self._folder:
            name = os.environ["PYTEST_XDIST_TESTRUNUID"] if self._worker else os.urandom(16).hex()
            self._folder = SharedFolder(settings.out, name, self._worker)
            self._close_at_exit()
            if threading.current_thread() is threading.main_thread():
                signals.listen()
        with signals.held():
            self._folder.expect(ids)
        with signals.allowed():
            pass  # a signal that had to wait is raised here

    def _rest_was_skipped(self) -> bool:
        """Whether unittest itself skipped the tests that never asked for their result."""
        stopped = getattr(self.outcome, "shouldStop", True) or getattr(self.outcome, "errors", ())
        return not (self._pytest or stopped or self._interrupted or signals.came())

    def _close_at_exit(self) -> None:
        atexit.unregister(self._close)
        atexit.register(self._close)

    def _close(self) -> None:
        with signals.held():
            _ignore_signals()
        trouble = ""
        if self._pytest:
            done = {result.id for result in self._run.results}
            self._run.results += [skip for skip in self._pytest.skips if skip.id not in done]
        try:
            if self._runner:
                self._runner.account_for(self._run)
            if self._folder:  # first, since pytest-xdist kills a worker that is slow to end
                trouble = self._folder.leave(self._run, self._rest_was_skipped())
        finally:
            if self._runner:
                self._runner.close()
        if trouble:
            complain(trouble)
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            os._exit(1)  # nothing else changes the exit status by now


def _ignore_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        signals.ignore()
