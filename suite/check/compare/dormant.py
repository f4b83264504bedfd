"""Reviews state that differs although the training has not: in memory, and in what was saved."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sameloss.common.recording.state import kind_of
from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.compare.cause import MOST_ROWS, Cause, describe_difference, differences
from sameloss.suite.check.compare.resumed import Resumed
from sameloss.suite.check.compare.rounding import drift_bound, sample_gap
from sameloss.suite.check.compare.saved import Change, SavedDifference, compare_saves
from sameloss.suite.check.compare.tolerance import CannotTell, Tolerance, differing
from sameloss.suite.check.compare.written import unmatched_files
from sameloss.suite.check.probe import state_keys
from sameloss.suite.check.recording import WHOLE_FILE, Recording
from sameloss.suite.results import Difference

DOUBTFUL = {
    "counter": "a saved counter differs",
    "value": "a saved value differs",
    "file": "a file that sameloss cannot read differs",
}


class Doubt(NamedTuple):
    text: str
    name: str  # for --ignore
    differences: tuple[Difference, ...]


@dataclass
class Review:
    causes: list[Cause] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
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
    if not found.causes:  # or the files would only repeat it
        _in_files(found, resumes)
    if not found.causes and may_doubt:
        _written_by_one(found, resumes, twin, exact)
    open_doubts = [d for d in found.doubts if last.reference.halted or _is_saved(d)]
    if open_doubts and not found.causes and may_doubt:
        doubt = CannotTell(
            f"The training is the same up to step {last.run.numbers[-1]}, but "
            f"{open_doubts[0].text}, and that may tell later.\nRestore it, or use --thorough "
            "or raise --steps until it takes effect. If it is no state, leave it out with "
            f"--ignore {shlex.quote(open_doubts[0].name)}."
        )
        doubt.differences = tuple(row for each in open_doubts for row in each.differences)
        raise doubt
    found.notes[:0] = (
        f"Without effect up to step {last.run.numbers[-1]}: {d.text}." for d in found.doubts
    )
    return found


def _is_saved(doubt: Doubt) -> bool:
    """Files outlast the training, so its end does not settle a doubt about their tensors."""
    return doubt.differences[0].key.startswith("file")


def _in_memory(found: Review, resumed: Resumed, tolerance: Tolerance) -> None:
    step, right = resumed.pairs(tolerance)[-1]
    ranks, weights, drawn = len(resumed.reference.ranks), [], resumed.reference.drawn()

    def doubt(key: str, text: str, number: int, when: str) -> None:
        name = state_keys.name_of(key).partition("/(")[0]
        found.doubts.append(Doubt(text, name, differences([key], number, ranks, when)))

    for key in differing(step, right):
        text, kind = describe_difference([key], step, right, ranks), kind_of(key)
        if kind == "parameters" and (state_keys.UNSAVED not in key or key in resumed.moving):
            if not (harmless := resumed.was_resized(key, step, right)):
                weights.append(key)
                continue
        elif kind == "parameters":
            harmless = resumed.was_resized(key, step, right)
        elif kind == "rng":
            # An object of the user's has a purpose. It has shown that if it gave a loader's seed.
            is_idle = state_keys.OWN not in key or key in resumed.moving
            harmless = is_idle and key not in drawn
            text += ", which the training draws from" if key in drawn else ""
        elif kind == "mode":
            harmless = state_keys.FROZEN not in key or state_keys.OTHER_MODEL in key
        else:
            harmless = kind == "data"
        if harmless:
            found.notes.append(f"Without effect up to step {step.number}: {text}.")
        else:
            doubt(key, text, step.number, "after the step")
    for key in resumed.unseeded_and_lost:
        text = f"{state_keys.described(key, ranks)} has no seed and was not restored"
        doubt(key, text, resumed.number, "at the resume")
    if weights:
        when = f" at the resume, and still at step {step.number}"
        when = when if weights[0] in resumed.at_start else f" at step {step.number}"
        text = describe_difference(weights, step, right, ranks, when)
        rows = differences(weights, step.number, ranks, "after the step")
        found.causes.append(Cause("parameters", f"{text}.", rows))


def _written_by_one(
    found: Review, resumes: Sequence[Resumed], twin: Recording, exact: bool
) -> None:
    for each in resumes:
        for text, write, is_certain in unmatched_files(
            each.run, each.reference, twin, each.earlier
        ):
            rows = (Difference(f"file: {write.path}", write.step, math.inf, 0, "in one run only"),)
            if is_certain and exact and not each.other_command:
                why = f"{text.capitalize()[0]}{text[1:]}. Look for a best score that was not saved."
                found.causes.append(Cause("extra", why, rows))
                return
            found.doubts.append(Doubt(text, re.sub(r"\d+", "*", write.path), rows))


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
            row = Difference(
                f"extra: {group.partition('/')[2]}", number, math.inf, 0, "after the step"
            )
            found.causes.append(Cause("extra", text, (row,)))
            return


def _in_files(found: Review, resumes: Sequence[Resumed]) -> None:
    kinds: dict[str, list[Change]] = {}
    for change in found.saved.changes:
        kinds.setdefault(change.kind, []).append(change)
    generators, records = kinds.pop("rng", []), kinds.pop("record", [])
    for kind, what in DOUBTFUL.items():
        if changes := kinds.pop(kind, []):
            found.doubts.append(_doubt(what, changes))
    for kind, changes in kinds.items():
        text = f"The next checkpoint differs: {_described(changes)}."
        found.causes.append(Cause(kind, text, _rows(changes)))
    if records:
        found.notes.append(f"Saved logs and times that differ: {_described(records)}.")
    # A generator that was seen to differ has had its verdict.
    seen = (
        kind_of(key) == "rng"
        for each in resumes
        for pair in each.pairs(Tolerance())
        for key in differing(*pair)
    )
    if generators and not any(seen):
        found.doubts.append(_doubt("a saved generator differs", generators))


def _doubt(what: str, changes: list[Change]) -> Doubt:
    first = changes[0]
    name = re.sub(r"\d+", "*", first.path) if first.name == WHOLE_FILE else first.name
    return Doubt(f"{what} ({_described(changes)})", name, _rows(changes))


def _rows(changes: list[Change]) -> tuple[Difference, ...]:
    return tuple(
        Difference(f"{each.kind}: {each.name}", each.step, math.inf, 0, f"in {each.path}")
        for each in changes[:MOST_ROWS]
    )


def _described(changes: list[Change]) -> str:
    first = changes[0]
    others = len({each.name for each in changes if each.step == first.step}) - 1
    names = f"{first.name} and {others} more" if others else first.name
    return f"{names} in {first.path}, saved after step {first.step}"
