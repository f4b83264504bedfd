"""Reviews state that differs although the training has not: in memory, and in what was saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sameloss.common.recording.state import kind_of
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.compare.cause import Cause, describe_difference
from sameloss.suite.check.compare.recording import Recording
from sameloss.suite.check.compare.resumed import Resumed
from sameloss.suite.check.compare.rounding import drift_bound, sample_gap
from sameloss.suite.check.compare.saved import Change, SavedDifference, compare_saves
from sameloss.suite.check.compare.tolerance import CannotTell, Tolerance, differing
from sameloss.suite.check.probe import state_keys


@dataclass
class Review:
    causes: list[Cause] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    saved: SavedDifference = field(default_factory=SavedDifference)


def review(
    resumes: Sequence[Resumed], twin: Recording, tolerance: Tolerance, may_doubt: bool
) -> Review:
    """Raises CannotTell if something differs that has had no effect yet, but may have one."""
    found, last = Review(), resumes[-1]
    # A layout of other shapes may keep other counters, and use its generators differently.
    if not last.is_whole:
        return found
    exact = tolerance.tensors
    _in_memory(found, last, tolerance)
    if not exact:
        _extra(found, last, twin)
    for each in resumes:
        saved = compare_saves(each.run, each.reference, twin, exact, not each.other_command)
        found.saved.steps += saved.steps
        found.saved.tensors += saved.tensors
        found.saved.changes += saved.changes
    unread = [path for each in resumes for save in each.run.saves for path in save.unread]
    found.notes += [f"Not compared, since sameloss cannot read it: {path}." for path in unread[:1]]
    if not found.causes:  # or the files would only repeat it
        _in_files(found, resumes)
    if found.doubts and not found.causes and last.reference.halted and may_doubt:
        raise CannotTell(
            f"The training is the same up to step {last.run.numbers[-1]}, but {found.doubts[0]}, "
            "and that may tell later.\nRestore it, or use --thorough or raise --steps until it "
            "takes effect. If it is no state, leave it out with --ignore."
        )
    found.notes[:0] = (
        f"Without effect up to step {last.run.numbers[-1]}: {d}." for d in found.doubts
    )
    return found


def _in_memory(found: Review, resumed: Resumed, tolerance: Tolerance) -> None:
    step, right = resumed.pairs(tolerance)[-1]
    ranks, weights = len(resumed.reference.ranks), []
    for key in differing(step, right):
        text, kind = describe_difference([key], step, right, ranks), kind_of(key)
        if kind == "parameters":
            is_cache = resumed.was_resized(key, step, right) or key not in resumed.moving
            harmless = state_keys.UNSAVED in key and is_cache
            weights += [] if harmless else [key]
        elif kind == "rng":
            # Harmless if its draws have changed nothing, or it is global and never drawn from.
            is_idle = key not in resumed.moving and state_keys.OWN not in key
            harmless = is_idle or resumed.drawn(key, resumed.number, step.number)
        else:
            harmless = kind in ("optimizer", "mode", "data")
        if harmless:
            found.notes.append(f"Without effect up to step {step.number}: {text}.")
        elif kind != "parameters":
            found.doubts.append(text)
    if weights:
        when = f" at the resume, and still at step {step.number}"
        when = when if weights[0] in resumed.at_start else f" at step {step.number}"
        text = describe_difference(weights, step, right, ranks, when)
        found.causes.append(Cause("parameters", f"{text}."))


def _extra(found: Review, resumed: Resumed, twin: Recording) -> None:
    """With rounding, the probe's `extra` is compared by its samples, after the first step."""
    number = resumed.number
    bound = drift_bound(resumed.run, resumed.reference, number)
    groups: dict[str, set[str]] = {}
    for entry in resumed.reference.entries[number].values():
        for key in entry.samples.keys() & entry.fingerprints.keys():
            groups.setdefault(key.partition(".")[0], set()).add(key)
    for group, keys in sorted(groups.items()):
        actual, expected, repeated = (
            [x for key in sorted(keys) for x in each.samples(number, key)]
            for each in (resumed.run, resumed.reference, twin)
        )
        if sample_gap(actual, expected) > max(bound, MULTIPLE * sample_gap(repeated, expected)):
            text = f"{group.partition('/')[2]} differs after step {number}, by more than rounding."
            found.causes.append(Cause("extra", text))
            return


def _in_files(found: Review, resumes: Sequence[Resumed]) -> None:
    kinds: dict[str, list[Change]] = {}
    for change in found.saved.changes:
        kinds.setdefault(change.kind, []).append(change)
    generators, values = kinds.pop("rng", []), kinds.pop("value", [])
    if counters := kinds.pop("counter", []):
        found.doubts.append(f"a saved counter differs ({_described(counters)})")
    for kind, changes in kinds.items():
        text = _described(changes)
        found.causes.append(Cause(kind, f"The next checkpoint differs: {text}."))
    if values:
        found.notes.append(
            f"Saved values that differ, with no effect so far: {_described(values)}."
        )
    # A generator that was seen to differ has had its verdict.
    seen = (
        kind_of(key) == "rng"
        for each in resumes
        for pair in each.pairs(Tolerance())
        for key in differing(*pair)
    )
    if generators and not any(seen):
        found.doubts.append(f"a saved generator differs ({_described(generators)})")


def _described(changes: list[Change]) -> str:
    first = changes[0]
    others = len({each.name for each in changes if each.step == first.step}) - 1
    names = f"{first.name} and {others} more" if others else first.name
    return f"{names} in {first.path}, saved after step {first.step}"
