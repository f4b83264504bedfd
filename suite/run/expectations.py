"""Known failures, and how they turn a result into `known` or `fixed`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from sameloss.common.spec.scenario import Case
from sameloss.suite.backend import backend_for
from sameloss.suite.results import Result, known_case

DRAWN = "explore"  # the family of the cases that `sameloss explore` draws


@dataclass(frozen=True)
class Expectation:
    """One known failure, as an expectations file describes it."""

    source: str  # the file and line that it comes from
    case: str
    status: str
    message: re.Pattern[str]
    reason: str
    link: str = ""
    device: str = "any"
    versions: Mapping[str, SpecifierSet] = field(default_factory=dict)

    def names(self, case: Case) -> bool:
        """Whether it may apply to the case. For a drawn case, only the message can tell."""
        is_drawn = case.family == DRAWN and not self.case.startswith("replay.")
        is_named = is_drawn or fnmatchcase(case.id, self.case)
        return is_named and set(self.versions) <= {*case.frameworks, *case.packages}

    def covers(self, device: str, versions: Mapping[str, str]) -> bool:
        return self.device in ("any", device) and all(
            _admits(specifier, versions.get(name, "")) for name, specifier in self.versions.items()
        )


def reconcile(
    expectations: Iterable[Expectation], case: Case, result: Result, versions: Mapping[str, str]
) -> Result:
    """The result as `known` or `fixed`, where an expectation makes it so."""
    fitting = [e for e in expectations if e.names(case) and e.covers(result.device, versions)]
    if case.family == DRAWN:
        fitting = [
            e for e in fitting if e.status == result.status and e.message.search(result.message)
        ]
    if not fitting or case.plant or result.status == "skip":
        return result

    def noted(status: str, *notes: str) -> Result:
        return replace(result, status=status, notes=(*result.notes, *notes))

    if result.status == "pass":
        reasons = (f"Expected to fail ({e.source}): {e.reason}" for e in fitting)
        return noted("fixed", *reasons, *_spare_workarounds(case))
    for each in fitting:
        if each.status == result.status and (found := each.message.search(result.message)):
            # The line in which the match starts has the figures.
            line = result.message.split("\n")[result.message.count("\n", 0, found.start())]
            return noted("known", " ".join(filter(None, (line.strip(), each.reason, each.link))))
    others = (f"{e.status} with `{e.message.pattern}` ({e.source})" for e in fitting)
    return noted(result.status, f"This is not the known failure: {'; '.join(others)}.")


def workaround_links(
    expectations: Sequence[Expectation], result: Result, versions: Mapping[str, str]
) -> dict[str, str]:
    """The upstream address of each workaround's bug, by preference the one for this version."""
    links = {}
    for name in result.workarounds:
        cases = {known_case(framework, name) for framework in versions}
        linked = [e for e in expectations if e.case in cases and e.link]
        if best := [e for e in linked if e.covers(result.device, versions)] or linked:
            links[name] = best[0].link
    return links


def _spare_workarounds(case: Case) -> list[str]:
    return [
        "Its workaround can go for this version: "
        f"see {framework}_cases/backend/training/workarounds.py."
        for framework in case.frameworks
        for name in backend_for(framework).workarounds
        if case.id == known_case(framework, name)
    ]


def _admits(specifier: SpecifierSet, version: str) -> bool:
    try:
        parsed = Version(version)
    except InvalidVersion:
        return False
    # Paddle calls a build of its development branch 0.0.0, and that is newer than any release.
    return specifier.contains(parsed if any(parsed.release) else Version("9999"), prereleases=True)
