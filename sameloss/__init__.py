"""Does a training run that is saved, killed and loaded again go on to the same loss?

The public API is `__all__`. Names load when first used, and none of them imports a framework.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import unittest

    from sameloss import probe
    from sameloss.common.assertions import (
        assert_close_losses,
        assert_matches_referee,
        assert_same_losses,
    )
    from sameloss.common.referee.bounds import Referee
    from sameloss.common.spec.layout import Layout
    from sameloss.common.spec.phase import (
        Call,
        Convert,
        Damage,
        Evaluate,
        FillDisk,
        Generate,
        Kill,
        Load,
        Phase,
        Save,
        Train,
    )
    from sameloss.common.spec.recipe import Data, Model, Optimizer, Recipe, Schedule
    from sameloss.common.spec.scenario import (
        Close,
        Holds,
        Identical,
        MatchesReferee,
        ResumesFrom,
        Scenario,
    )
    from sameloss.suite.portable.loading import load_portable
    from sameloss.suite.portable.saving import save_portable
    from sameloss.suite.testcase import ScenarioTest

if sys.hexversion < 0x030A0000:  # a framework's own interpreter gets here without pip's check
    sys.exit(f"sameloss needs Python 3.10 or newer, and {sys.executable} is older")

__version__ = "0.1.0"

# A zip file, or git without symlinks, loses this package's links. Their targets are one level up.
_HERE = os.path.dirname(os.path.realpath(__file__))
if not os.path.isfile(os.path.join(_HERE, "common", "__init__.py")):
    __path__.append(os.path.dirname(_HERE))

__all__ = [
    "Call",
    "Close",
    "Convert",
    "Damage",
    "Data",
    "Evaluate",
    "FillDisk",
    "Generate",
    "Holds",
    "Identical",
    "Kill",
    "Layout",
    "Load",
    "MatchesReferee",
    "Model",
    "Optimizer",
    "Phase",
    "Recipe",
    "Referee",
    "ResumesFrom",
    "Save",
    "Scenario",
    "ScenarioTest",
    "Schedule",
    "Train",
    "assert_close_losses",
    "assert_matches_referee",
    "assert_same_losses",
    "load_portable",
    "probe",
    "save_portable",
]

_MODULES = (  # the cheapest to import first
    "common.spec.layout",
    "common.spec.recipe",
    "common.spec.phase",
    "common.assertions",
    "common.spec.scenario",
    "suite.portable.loading",  # before those that a trainer's interpreter may be unable to import
    "suite.portable.saving",
    "suite.testcase",
    "common.referee.bounds",
)


def __getattr__(name: str) -> Any:
    if name == "probe":
        return importlib.import_module("sameloss.probe")
    if name in __all__:
        for module_name in _MODULES:
            if hasattr(module := importlib.import_module(f"sameloss.{module_name}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'sameloss' has no attribute {name!r}")


def load_tests(
    loader: unittest.TestLoader, tests: unittest.TestSuite, pattern: str | None
) -> unittest.TestSuite:
    """Give unittest the cases, unless discovery has already found them in a checkout's folders."""
    import fnmatch
    import pkgutil

    if "paddle_cases" not in sys.modules:  # noqa: TID251
        for name in ("paddle_cases", "suite", "torch_cases"):  # by name, as the links may be lost
            package = importlib.import_module(f"sameloss.{name}")
            for found in pkgutil.iter_modules(package.__path__):
                if fnmatch.fnmatch(f"{found.name}.py", pattern or "test*.py"):
                    tests.addTests(loader.loadTestsFromName(f"{package.__name__}.{found.name}"))
    return tests
