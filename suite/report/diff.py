"""What changed between two runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from sameloss.suite.report.merge import by_id
from sameloss.suite.report.text import first_line
from sameloss.suite.results import Result, Run

PASSING = ("pass", "fixed")


class Kind(Enum):
    """The kinds of change, in the order in which they are shown."""

    FAILING = "newly failing"
    SKIPPED = "passed before, now skipped"
    KNOWN = "now a known failure"
    OTHERWISE = "still failing, in another way"
    FIXED = "fixed"
    MOVED = "still passing, with other losses"
    UNTRIED = "failed before, now skipped"
    RUNNING = "skipped before, now passing"
    ADDED = "added"
    REMOVED = "removed"


REGRESSIONS = (Kind.FAILING, Kind.SKIPPED)


@dataclass(frozen=True)
class Change:
    kind: Kind
    id: str
    detail: str = ""


@dataclass(frozen=True)
class Diff:
    """The changes between an old run and a new one."""

    changes: tuple[Change, ...]
    shared: int  # the number of cases that ran in both
    still_failing: int
    doubts: tuple[str, ...]  # why the runs may differ even if no change was found
    regressed: bool


def compare(old: Run, new: Run) -> Diff:
    before, after = by_id(old.results), by_id(new.results)
    seeds = [run.environment.get("seed", "default") for run in (old, new)]
    changes, doubts, half_recorded = [], [], 0
    for case, now in after.items():
        then = before.get(case)
        if kind := _kind(then, now):
            statuses = f"{then.status if then else 'absent'} -> {now.status}"
            detail = ": ".join(filter(None, (statuses, first_line(now.message))))
            changes.append(Change(kind, case, detail))
        elif then and now.status in PASSING and seeds[0] == seeds[1]:
            if bool(then.curves) != bool(now.curves):
                half_recorded += 1
            elif movement := _movement(then, now):
                changes.append(Change(Kind.MOVED, case, movement))
    changes += [
        Change(Kind.REMOVED, case, f"{then.status} -> absent")
        for case, then in before.items()
        if case not in after and case not in new.unfinished
    ]
    if seeds[0] != seeds[1]:
        doubts.append(f"The seeds differ ({' and '.join(seeds)}), so losses were not compared.")
    if half_recorded:
        doubts.append(f"Only one run has the losses of {half_recorded} of the cases.")
    if old.incomplete:
        doubts.append("The old run is incomplete.")
    shared = [(before[case], now) for case, now in after.items() if case in before]
    return Diff(
        tuple(changes),
        sum("skip" not in (then.status, now.status) for then, now in shared),
        sum(then.red and now.red for then, now in shared),
        tuple(doubts),
        new.incomplete or any(change.kind in REGRESSIONS for change in changes),
    )


def _kind(then: Result | None, now: Result) -> Kind | None:
    if now.red and then and then.red:
        return None if (then.status, then.lost) == (now.status, now.lost) else Kind.OTHERWISE
    if now.red:
        return Kind.FAILING
    if then is None:
        return Kind.ADDED
    if then.status == now.status:
        return None
    if now.status == "skip":
        return Kind.SKIPPED if then.status in PASSING else Kind.UNTRIED
    if now.status == "known":
        return Kind.KNOWN
    if then.status == "skip":
        return Kind.RUNNING
    return None if then.status in PASSING else Kind.FIXED


def _movement(then: Result, now: Result) -> str:
    shapes = [[(curve.label, curve.steps) for curve in result.curves] for result in (then, now)]
    if shapes[0] != shapes[1]:
        return "its phases or steps are not the same, so its losses cannot be paired"
    moved = list(_moved_losses(then, now))
    if not moved:
        return ""
    step, label, old, new = min(moved, key=lambda each: each[0])
    gaps = (abs(new - old) for *_, old, new in moved)
    furthest = max(math.inf if math.isnan(gap) else gap for gap in gaps)
    return f"first at step {step} ({label}): {old!r} -> {new!r}; by up to {furthest:.2g}"


def _moved_losses(then: Result, now: Result) -> Iterator[tuple[int, str, float, float]]:
    for before, after in zip(then.curves, now.curves, strict=True):
        for step, old, new in zip(after.steps, before.losses, after.losses, strict=True):
            if old != new and not (math.isnan(old) and math.isnan(new)):
                yield step, after.label, old, new
