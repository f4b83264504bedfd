"""The suite's own cases, found in the same test modules that unittest discovers."""

import importlib
import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase

from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.scenario import Case
from sameloss.suite.testcase import ScenarioTest, selects

PACKAGES = (*(f"{framework}_cases" for framework in FRAMEWORKS), "suite")


def all_cases() -> list[Case]:
    cases: list[Case] = []
    for name in PACKAGES:
        package = importlib.import_module(f"sameloss.{name}")
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if ".test_" in found.name:
                for value in vars(importlib.import_module(found.name)).values():
                    if isinstance(value, type) and issubclass(value, ScenarioTest):
                        cases += value.cases.values()
    return cases


def select(
    patterns: Sequence[str] = (), tier: str = "full", framework: str | None = None
) -> list[Case]:
    """A pattern works as unittest's `-k`: a substring, or a whole match if it has a `*`."""
    globs = [pattern if "*" in pattern else f"*{pattern}*" for pattern in patterns] or ["*"]
    return [
        case
        for case in all_cases()
        if selects(case, tier, framework) and any(fnmatchcase(case.id, glob) for glob in globs)
    ]


def shard(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Part `index` of `count`, from 1. Cases that share a phase stay together while parts can
    still be even; a group that outweighs a whole part is cut up."""
    groups: list[list[Case]] = []
    for case in cases:
        own = set(case.scenario.phases)
        joined = [g for g in groups if any(own.intersection(c.scenario.phases) for c in g)]
        groups = [g for g in groups if g not in joined] + [[*(c for g in joined for c in g), case]]
    fair = _weight(cases) / count
    pieces: list[list[Case]] = []
    for group in groups:
        pieces.append([])
        for case in sorted(group, key=cases.index):
            if pieces[-1] and _weight([*pieces[-1], case]) > fair:
                pieces.append([])
            pieces[-1].append(case)
    parts: list[list[Case]] = [[] for _ in range(count)]
    for piece in sorted(pieces, key=lambda piece: -_weight(piece)):
        min(parts, key=_weight).extend(piece)
    return [case for case in cases if case in parts[index - 1]]


def _weight(cases: Sequence[Case]) -> int:
    """Time goes with the number of ranks that are started."""
    return sum(phase.layout.world for phase in {p for case in cases for p in case.scenario.phases})
