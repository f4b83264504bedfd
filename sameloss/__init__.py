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
    from sameloss.common.layout import Layout
    from sameloss.common.phase import Convert, Evaluate, Generate, Load, Phase, Save, Train
    from sameloss.common.recipe import Data, Model, Optimizer, Recipe, Schedule
    from sameloss.common.referee.bounds import Referee
    from sameloss.suite.scenario import Close, Identical, MatchesReferee, Scenario
    from sameloss.suite.testcase import ScenarioTest

if sys.hexversion < 0x030A0000:  # a framework's own interpreter gets here without pip's check
    sys.exit(f"sameloss needs Python 3.10 or newer, and {sys.executable} is older")

__version__ = "0.1.0"

__all__ = [
    "Close",
    "Convert",
    "Data",
    "Evaluate",
    "Generate",
    "Identical",
    "Layout",
    "Load",
    "MatchesReferee",
    "Model",
    "Optimizer",
    "Phase",
    "Recipe",
    "Referee",
    "Save",
    "Scenario",
    "ScenarioTest",
    "Schedule",
    "Train",
    "assert_close_losses",
    "assert_matches_referee",
    "assert_same_losses",
    "probe",
]

_HOMES = (  # the cheapest to import first
    "common.layout",
    "common.recipe",
    "common.phase",
    "common.assertions",
    "suite.scenario",
    "suite.testcase",
    "common.referee.bounds",
)


def __getattr__(name: str) -> Any:
    if name == "probe":
        return importlib.import_module("sameloss.probe")
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"sameloss.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'sameloss' has no attribute {name!r}")


def load_tests(
    loader: unittest.TestLoader, tests: unittest.TestSuite, pattern: str | None
) -> unittest.TestSuite:
    """Discovery in a checkout has met the cases in their real folders before it comes here."""
    if "paddle_cases" not in sys.modules:
        tests.addTests(loader.discover(os.path.dirname(__file__), pattern or "test*.py"))
    return tests
