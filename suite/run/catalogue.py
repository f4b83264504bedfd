"""The cases: the suite's own, from the test modules that unittest discovers, or a user's."""

import importlib
import itertools
import pkgutil
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from sameloss.common.spec.phase import Phase
from sameloss.common.spec.scenario import Case
from sameloss.suite.backend import FRAMEWORKS

PACKAGES = (*(f"{framework}_cases" for framework in FRAMEWORKS), "suite")
USERS_CASES: list[Case] = []  # those that a user's modules have defined so far


def all_cases() -> list[Case]:
    cases: list[Case] = []
    for name in PACKAGES:
        package = importlib.import_module(f"sameloss.{name}")
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if ".test_" in found.name:
                for value in vars(importlib.import_module(found.name)).values():
                    if isinstance(value, type):  # a `ScenarioTest` has its `cases`
                        cases += getattr(value, "cases", {}).values()
    return cases


def select(
    patterns: Sequence[str] = (),
    tier: str = "full",
    framework: str | None = None,
    among: Sequence[Case] | None = None,
) -> list[Case]:
    """Select cases. A pattern works as unittest's `-k`: a substring, or with `*` a whole match."""
    globs = [pattern if "*" in pattern else f"*{pattern}*" for pattern in patterns] or ["*"]
    return [
        case
        for case in (all_cases() if among is None else among)
        if case.is_in(tier, framework) and any(fnmatchcase(case.id, glob) for glob in globs)
    ]


def shard(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Return part `index` of `count`, counted from 1. Cases that share a phase stay together,
    unless their group is more work than a whole part."""
    numbers: dict[Phase, int] = {}
    needs = [{numbers.setdefault(p, len(numbers)) for p in case.scenario.phases} for case in cases]
    ranks = [phase.layout.world for phase in numbers]

    def weight(members: Iterable[int]) -> int:
        """Estimate the time that these cases take, by the number of ranks that they start."""
        return sum(ranks[phase] for phase in {p for member in members for p in needs[member]})

    groups: list[list[int]] = []
    for member, own in enumerate(needs):
        joined = [group for group in groups if any(own & needs[other] for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([member, *itertools.chain(*joined)]))
    pieces: list[list[int]] = []
    for group in groups:
        pieces.append([])
        for member in group:
            if pieces[-1] and weight([*pieces[-1], member]) > sum(ranks) / count:
                pieces.append([])
            pieces[-1].append(member)
    parts: list[list[int]] = [[] for _ in range(count)]
    for piece in sorted(pieces, key=weight, reverse=True):
        min(parts, key=weight).extend(piece)
    return [cases[member] for member in sorted(parts[index - 1])]
