"""Scenarios as unittest test methods."""

from __future__ import annotations

import atexit
import os
import unittest
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from parameterized import parameterized

from sameloss.common.errors import UsageError, require
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.report.results import Result, Run
from sameloss.suite.scenario import Case, Scenario
from sameloss.suite.settings import Settings, word

if TYPE_CHECKING:
    from sameloss.suite.runner import Runner

__unittest = True  # keeps this file's frames out of failure messages


class CaseError(Exception):
    """A rank raised, hung or died."""


class ScenarioTest(unittest.TestCase):
    """Set `framework` and `scenarios` in a subclass, and each scenario becomes a test method."""

    framework: ClassVar[str | None] = None
    scenarios: ClassVar[Iterable[Scenario]] = ()
    cases: ClassVar[dict[str, Case]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.scenarios = tuple(cls.scenarios)
        prefix = f"{cls.__module__.removeprefix('sameloss.')}.{cls.__qualname__}"
        ours = prefix.partition(".")[0] in ("suite", f"{cls.framework}_cases")
        cls.cases = {}
        for scenario in cls.scenarios:
            name, bound = f"test_{scenario.name}", scenario.bound(cls.framework)
            require(name not in cls.cases, f"{prefix} has two scenarios called {scenario.name}")
            for phase in bound.phases:
                backend_for(phase.framework)
            repeat = f"python -m unittest {prefix}.{name}"
            if ours:  # a plain pattern would also match longer names
                repeat = f"sameloss run -k '*{prefix}.{name}'"
            cls.cases[name] = Case(f"{prefix}.{name}", bound, repeat=repeat)

        tier, only = (word(os.environ.get(f"SAMELOSS_{n}", "")) for n in ("TIER", "FRAMEWORK"))
        names = [(name,) for name, case in cls.cases.items() if selects(case, tier, only)]
        methods: dict[str, Any] = {}
        if names:
            parameterized.expand(
                names,
                name_func=lambda _function, _number, row: row.args[0],
                doc_func=lambda *_: None,
                namespace=methods,
            )(lambda self, name: self._check(self.cases[name]))
        for name, method in methods.items():
            setattr(cls, name, method)

    def __init__(self, methodName: str = "runTest") -> None:  # noqa: N803
        super().__init__(methodName)
        if methodName in self.cases:
            _loaded[id(self)] = self

    def _check(self, case: Case) -> None:
        result = _shared.result(case)
        if result.status == "skip":
            self.skipTest(result.message)
        if result.status == "fail":
            self.fail(result.explanation)
        if result.red:
            raise CaseError(f"{result.status}: {result.explanation}")
        if result.status != "pass":
            print(f"\n{result.status.upper()} {result.id}")


def selects(case: Case, tier: str | None, framework: str | None) -> bool:
    """Asking for one framework leaves out the cases that need the other one too."""
    in_tier = tier != "quick" or case.scenario.tier == "quick"
    return in_tier and (framework not in FRAMEWORKS or case.frameworks == [framework])


class _SharedRun:
    """One runner for all tests of this process.

    The first test starts the phases of every test that was loaded, so they overlap and share
    just as under `sameloss run`.
    """

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._refusal = ""
        self._results: list[Result] = []

    def result(self, case: Case) -> Result:
        waiting = [test.cases[test._testMethodName] for test in _loaded.values()]
        _loaded.clear()
        if not self._runner and not self._refusal:
            try:
                self._runner = self._open([case, *waiting])
            except UsageError as error:
                self._refusal = str(error)
        if not self._runner:
            raise CaseError(self._refusal)
        for each in (case, *waiting):
            self._runner.start(each)
        self._results.append(self._runner.result(case))
        return self._results[-1]

    def _open(self, cases: list[Case]) -> Runner:
        from sameloss.suite.report.outputs import DEFAULT_OUT
        from sameloss.suite.runner import Runner

        settings = Settings.from_environment()
        frameworks = {framework for case in cases for framework in case.frameworks}
        runner = Runner(settings, sorted(frameworks), settings.out or DEFAULT_OUT)
        atexit.register(self._close, runner)
        runner.require_what_was_asked_for()
        return runner

    def _close(self, runner: Runner) -> None:
        from sameloss.suite.report.outputs import write_outputs

        runner.close()
        if runner.settings.out and self._results:
            run = Run(runner.environment(), self._results)
            runner.account_for(run)
            write_outputs(run, runner.settings.out)


_loaded: weakref.WeakValueDictionary[int, ScenarioTest] = weakref.WeakValueDictionary()
_shared = _SharedRun()
