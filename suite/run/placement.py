"""Where a case runs, or why it cannot."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from sameloss.common.spec.phase import Phase, Publish
from sameloss.common.spec.scenario import Case
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.launch.installation import Installation
from sameloss.suite.launch.pool import PhaseRequest, Pool
from sameloss.suite.report.text import count_of
from sameloss.suite.results import Result
from sameloss.suite.settings import Settings


class Placement(NamedTuple):
    device: str
    notes: tuple[str, ...] = ()


def place(
    case: Case, settings: Settings, installations: Mapping[str, Installation], pool: Pool
) -> Placement | Result:
    if mistake := next(filter(None, map(_mistyped, case.scenario.phases)), None):
        return Result.of(case, "error", message=mistake)
    found = [installations[name].findings for name in case.packages]
    if unusable := next(filter(None, (each.broken or each.outdated for each in found)), None):
        return Result.of(case, "error", message=unusable)
    if missing := next((each.missing for each in found if each.missing), None):
        return Result.of(case, "skip", message=missing)

    phases = [phase for phase in case.scenario.phases if not phase.has(Publish)]
    kinds = [each.kind for phase in phases for each in installations[phase.package].devices]
    kind = settings.device if settings.device != "auto" else next(iter(kinds), "cpu")
    notes = []
    widest = max(phases, key=lambda phase: phase.layout.world - pool.room(phase.package, kind))
    if kind != "cpu" and (shortage := _shortage(widest, kind, pool)):
        if settings.device != "auto":
            return Result.of(case, "skip", message=shortage)
        kind, notes = "cpu", [f"Ran on CPU: {shortage}."]
    for phase in phases:
        own = backend_for(phase.framework).obstacle(phase, kind)
        if obstacle := own or pool.lacks_memory(PhaseRequest(phase, kind)):
            return Result.of(case, "skip", message=obstacle)
    if kind != "cpu":
        world, count = max(
            ((phase.layout.world, pool.count(phase.package, kind)) for phase in phases),
            key=lambda pair: pair[0] / pair[1],
        )
        notes += [f"{world} ranks shared {count_of(kind, count)}."] if world > count else []
    notes += [each for phase in phases for each in backend_for(phase.framework).remarks(phase)]
    return Placement(kind, tuple(dict.fromkeys(notes)))


def _mistyped(phase: Phase) -> str | None:
    """Report a schedule or sharding that no framework has. If one has it, the others skip."""
    backends = [backend_for(framework) for framework in FRAMEWORKS]
    for what, name, known in (
        ("schedule", phase.layout.schedule, {each for b in backends for each in b.schedules}),
        ("sharding", phase.layout.sharding, {each for b in backends for each in b.shardings}),
    ):
        if name and name not in known:
            near = difflib.get_close_matches(name.lower(), known, 1)
            hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(sorted(known))}"
            return f"There is no {what} {name!r}: {hint}"
    return None


def _shortage(phase: Phase, kind: str, pool: Pool) -> str | None:
    package, world = phase.package, phase.layout.world
    count, room = pool.count(package, kind), pool.room(package, kind)
    if world <= room:
        return None
    if room > count:
        return f"it has {world} ranks, and only {room} fit on {count_of(kind, count)}"
    return f"it needs {count_of(kind, world)}, and {package} sees {count}"
