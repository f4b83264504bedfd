"""Scenarios, and the cases that come of binding them to a framework."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace

from sameloss.common.errors import require, require_choice
from sameloss.common.spec.phase import Call, Phase

TIERS = ("quick", "full")


@dataclass(frozen=True)
class Identical:
    """`actual`, with the lives before it, equals `expected` bit for bit and ends where it ends."""

    actual: Phase
    expected: Phase


@dataclass(frozen=True)
class Close:
    """The same, within the bounds that the referee derives."""

    actual: Phase
    expected: Phase


@dataclass(frozen=True)
class MatchesReferee:
    """`actual`, with the lives before it, is within the derived bounds of the referee."""

    actual: Phase


@dataclass(frozen=True)
class ResumesFrom:
    """Its last load names `damage`, and takes the checkpoint of `step` or, if None, refuses."""

    actual: Phase
    step: int | None
    damage: str = ""


@dataclass(frozen=True)
class Holds:
    """The functions that `actual` calls raise no AssertionError."""

    actual: Phase


Check = Identical | Close | MatchesReferee | ResumesFrom | Holds


@dataclass(frozen=True)
class Scenario:
    """A name and checks. The phases are those that the checks name, and the lives before them.

    Some things are checked in every phase unasked: a save changes nothing, a load brings back
    all that was saved, copies of a tensor agree, and the schedule asked for is the one that ran.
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
            require(
                not isinstance(check, Close | MatchesReferee)
                or not check.actual.recipe.model.dropout,
                f"{type(check).__name__} needs recipe.without_dropout(): the masks cannot agree",
            )
            require(not isinstance(check, Holds) or check.actual.has(Call), "Holds needs a Call")

    @property
    def phases(self) -> tuple[Phase, ...]:
        named = (phase for check in self.checks for phase in _phases_of(check).values())
        return tuple(dict.fromkeys(earlier for phase in named for earlier in phase.chain))

    def bound(self, framework: str | None = None, seed: int | None = None) -> Scenario:
        """With `framework` in each phase that names none, and with another seed if one is given."""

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
    """A bound scenario. `plant` is a fault to plant in its ranks, which the checks never see."""

    id: str
    scenario: Scenario
    plant: str | None = None
    repeat: str = ""
    timeout: float | None = None  # in place of the run's own
    family: str = ""  # the heading under which the report shows it

    def is_in(self, tier: str | None, framework: str | None) -> bool:
        """Asking for one framework leaves out the cases that need the other one too."""
        in_tier = tier != "quick" or self.scenario.tier == "quick"
        return in_tier and (not framework or self.frameworks == [framework])

    @property
    def frameworks(self) -> list[str]:
        return list(dict.fromkeys(str(phase.framework) for phase in self.scenario.phases))


def _phases_of(check: Check) -> dict[str, Phase]:
    values = {field.name: getattr(check, field.name) for field in fields(check)}
    return {name: value for name, value in values.items() if isinstance(value, Phase)}
