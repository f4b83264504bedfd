"""Scenarios as unittest test methods."""

import os
import unittest
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

from parameterized import parameterized

from sameloss.common.errors import require
from sameloss.common.spec.scenario import Case, Scenario
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.run.catalogue import USERS_CASES
from sameloss.suite.run.shared_run import SharedRun
from sameloss.suite.settings import word

__unittest = True  # keeps this file's frames out of failure messages
_FRAMEWORK_OF = {f"{name}_cases": name for name in FRAMEWORKS}  # of our own packages


class CaseError(Exception):
    """A rank raised, hung or died."""


class ScenarioTest(unittest.TestCase):
    """Makes a test method of each scenario. Set `framework` and `scenarios` in a subclass."""

    framework: ClassVar[str | None] = None
    scenarios: ClassVar[Iterable[Scenario]] = ()
    cases: ClassVar[dict[str, Case]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _shared.meet_pytest()
        cls.scenarios = tuple(cls.scenarios)
        prefix = f"{cls.__module__.removeprefix('sameloss.')}.{cls.__qualname__}"
        package = prefix.partition(".")[0]
        cls.framework = cls.framework or _FRAMEWORK_OF.get(package)
        ours = package in ("suite", f"{cls.framework}_cases")
        cls.cases, family = {}, cls.__name__.removeprefix("Test") if ours else prefix
        for scenario in cls.scenarios:
            require(isinstance(scenario, Scenario), f"{prefix}.scenarios takes only Scenarios")
            name, bound = f"test_{scenario.name}", scenario.bound(cls.framework)
            require(name not in cls.cases, f"{prefix} has two scenarios called {scenario.name}")
            for phase in bound.phases:
                backend_for(phase.framework)
            repeat = f"python -m unittest {prefix}.{name}"
            if ours:  # a plain pattern would also match longer names
                repeat = f"sameloss run -k '*{prefix}.{name}'"
            cls.cases[name] = Case(f"{prefix}.{name}", bound, repeat=repeat, family=family)
        if not ours:
            USERS_CASES.extend(cls.cases.values())

        tier, only = (word(os.environ.get(f"SAMELOSS_{n}", "")) for n in ("TIER", "FRAMEWORK"))
        only = only if only in FRAMEWORKS else ""  # a wrong value is reported when a test runs
        names = [(name,) for name, case in cls.cases.items() if case.is_in(tier, only)]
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
            _shared.announce()

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        _shared.outcome = result
        return super().run(result)

    def _check(self, case: Case) -> None:
        loaded = [test.cases[test._testMethodName] for test in _loaded.values()]
        _loaded.clear()
        result = _shared.result(case, loaded)
        if result.status == "skip":
            self.skipTest(result.message)
        if result.status == "fail":
            self.fail(result.explanation)
        if result.red:
            raise CaseError(f"{result.status}: {result.explanation}")
        if result.status != "pass":
            print(f"\n{result.status.upper()} {result.id}")


_loaded: weakref.WeakValueDictionary[int, ScenarioTest] = weakref.WeakValueDictionary()
_shared = SharedRun()
