"""Scenarios and their checks. A case is a scenario that is bound to a framework."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace

from sameloss.common.errors import require, require_choice
from sameloss.common.spec import quantization
from sameloss.common.spec.phase import Call, Phase

TIERS = ("quick", "full")


@dataclass(frozen=True)
class Identical:
    """Checks that `actual` and `expected` agree bit for bit, and end at the same step.

    The phases that lead up to `actual` are compared too.
    """

    actual: Phase
    expected: Phase


@dataclass(frozen=True)
class Close:
    """Like `Identical`, but allows differences within the bounds that the referee derives."""

    actual: Phase
    expected: Phase


@dataclass(frozen=True)
class MatchesReferee:
    """Checks that `actual` and the phases before it match the referee, within its bounds."""

    actual: Phase


@dataclass(frozen=True)
class ResumesFrom:
    """Checks which checkpoint the last load of `actual` takes, and what damage it reports."""

    actual: Phase
    step: int | None  # the step of that checkpoint, or None if the load must refuse
    damage: str = ""  # text that the load's report of damage must contain


@dataclass(frozen=True)
class Holds:
    """Checks that the functions that `actual` calls raise no AssertionError."""

    actual: Phase


Check = Identical | Close | MatchesReferee | ResumesFrom | Holds


@dataclass(frozen=True)
class Scenario:
    """A named set of checks. It runs the phases that they name, and the phases before those.

    Every phase is also checked automatically: a save changes nothing, a load restores all that was
    saved, the copies of a tensor agree, and the requested schedule is the one that ran.
    """

    name: str
    checks: tuple[Check, ...]
    tier: str = "full"

    def __post_init__(self) -> None:
        object.__setattr__(self, "checks", tuple(self.checks))
        require(re.fullmatch(r"\w+", self.name), f"{self.name!r}: use letters, digits and _ only")
        require_choice("the tier", self.tier, TIERS)
        require(self.checks, f"the scenario {self.name} has no check")
        for check in self.checks:
            require(isinstance(check, Check), f"{check!r} is no check, such as Identical(a, b)")
            if isinstance(check, Close | MatchesReferee):
                recipe, needs = check.actual.recipe, f"{type(check).__name__} needs"
                dropout, workers = recipe.model.dropout, recipe.data.workers
                require(not dropout, f"{needs} recipe.without_dropout(): the masks cannot agree")
                require(not workers, f"{needs} Data.workers=0: a loader has an order of its own")
            if isinstance(check, Close):
                quantization.require_close_is_possible(check.actual, check.expected)
            if isinstance(check, MatchesReferee):
                quantization.require_none(*(phase.recipe for phase in check.actual.chain))
            require(not isinstance(check, Holds) or check.actual.has(Call), "Holds needs a Call")

    @property
    def phases(self) -> tuple[Phase, ...]:
        named = (phase for check in self.checks for phase in _phases_of(check).values())
        chains = (phase for last in named for phase in last.chain)
        return tuple(dict.fromkeys(p for phase in chains for p in (phase.publisher, phase) if p))

    def bound(self, framework: str | None = None, seed: int | None = None) -> Scenario:
        """Return a copy with `framework` in each phase that has none, and with `seed` if given."""

        def bind(phase: Phase) -> Phase:
            return replace(
                phase,
                framework=phase.framework or framework,
                recipe=phase.recipe if seed is None else replace(phase.recipe, seed=seed),
                after=phase.after and bind(phase.after),
            )

        checks = (
            replace(check, **{name: bind(phase) for name, phase in _phases_of(check).items()})  # type: ignore[arg-type]
            for check in self.checks
        )
        return replace(self, checks=tuple(checks))


@dataclass(frozen=True)
class Case:
    """A scenario that is bound to a framework. Each case gets one result."""

    id: str
    scenario: Scenario
    plant: str | None = None  # a fault to plant in the ranks; the checks are not told of it
    repeat: str = ""  # the command that runs this case again
    timeout: float | None = None  # overrides the run's time limit
    family: str = ""  # the heading under which the report shows it
    notes: tuple[str, ...] = ()  # what its result must say, however it ends

    def is_in(self, tier: str | None, framework: str | None) -> bool:
        """Whether this case is selected. A `framework` excludes cases that need another too."""
        in_tier = tier != "quick" or self.scenario.tier == "quick"
        return in_tier and (not framework or self.frameworks == [framework])

    @property
    def frameworks(self) -> list[str]:
        return list(dict.fromkeys(str(phase.framework) for phase in self.scenario.phases))

    @property
    def packages(self) -> list[str]:
        """The frameworks and libraries that its ranks run on."""
        return list(dict.fromkeys(phase.package for phase in self.scenario.phases))


def _phases_of(check: Check) -> dict[str, Phase]:
    values = {field.name: getattr(check, field.name) for field in fields(check)}
    return {name: value for name, value in values.items() if isinstance(value, Phase)}
