"""Compares what the resumed and the uninterrupted run saved after the same step."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.compare.rounding import drift_bound, sample_gap
from sameloss.suite.check.recording import WHOLE_FILE, Recording, Save, Saved, sort_of

# A background save may show a step later in one run than in another.
LATENESS = 1
NO_TENSORS = ("value", "counter", "record")


class Change(NamedTuple):
    step: int
    kind: str
    path: str
    name: str


@dataclass
class SavedDifference:
    steps: list[int] = field(default_factory=list)  # those whose files were compared
    tensors: int = 0
    changes: list[Change] = field(default_factory=list)


def compare_saves(
    run: Recording, reference: Recording, twin: Recording, exact: bool, same_names: bool
) -> SavedDifference:
    """Unless it is `exact`, tensors of floats may differ by rounding."""
    found = SavedDifference()
    theirs_by_step, repeats_by_step = ({s.step: s for s in e.saves} for e in (reference, twin))
    numbered = _numbered(reference.saves)
    for save in filter(attrgetter("files"), run.saves):
        bound = 0 if exact else drift_bound(run, reference, save.step)
        for path, (ours, *theirs) in _counterparts(save, theirs_by_step, numbered).items():
            repeats = _counterparts(theirs[0].save, repeats_by_step, numbered).get(theirs[0].path)
            if not repeats:
                continue
            right, repeat = theirs[0].entries, repeats[1].entries
            names = [n for n in right if n in ours.entries or (same_names and n in repeat)]
            steady = [n for n in names if n in repeat and repeat[n] == right[n]]
            floats = [n for n in names if bound and right[n].sample and n in repeat]
            changed = [
                name
                for name in steady
                if name not in floats
                and all(each.entries.get(name) != ours.entries.get(name) for each in theirs)
                # Paddle numbers its optimizer's names by how many layers a process has built.
                and (name in ours.entries or right[name].kind != "optimizer")
            ]
            if WHOLE_FILE in right and ours.entries != right:
                changed = [WHOLE_FILE]  # it may have a time in it, and yet has not been compared
            changed += _beyond_rounding(floats, ours.entries, right, repeat, bound)
            found.changes += [Change(save.step, right[n].kind, path, n) for n in changed]
            tensors = sum(right[n].kind not in NO_TENSORS for n in {*steady, *floats})
            found.tensors += tensors
            found.steps += [save.step] * bool(tensors and save.step not in found.steps)
    return found


class _File(NamedTuple):
    save: Save
    path: str

    @property
    def entries(self) -> dict[str, Saved]:
        return self.save.files[self.path]


def _counterparts(
    save: Save, others: Mapping[int, Save], numbered: set[str]
) -> dict[str, list[_File]]:
    """For each file that has some: itself, then its versions in the other run, nearest first."""
    shifts = sorted(range(-LATENESS, LATENESS + 1), key=abs)
    near = [others[save.step + shift] for shift in shifts if save.step + shift in others]
    found = {
        path: [_File(save, path), *(_File(each, path) for each in near if path in each.files)]
        for path in save.files
    }
    if near and near[0].step == save.step:  # a name may hold a time, or count the starts
        ours, theirs = sorted(save.files.keys() - near[0].files), near[0].files.keys() - save.files
        if len(ours) == len(theirs):
            for path, other in zip(ours, sorted(theirs), strict=True):
                found[path].append(_File(near[0], other))
    # Another step's file can confirm a match. It shows a difference only if its name has the step.
    return {
        path: files
        for path, files in found.items()
        if files[1:] and (files[1].save.step == save.step or path in numbered)
    }


def _numbered(saves: Sequence[Save]) -> set[str]:
    """The paths that were saved once, and that have the number of their step in them."""
    paths = Counter(path for save in saves for path in save.paths)
    sorts = Counter(map(sort_of, paths.elements()))
    return {path for path, count in paths.items() if count == 1 < sorts[sort_of(path)]}


def _beyond_rounding(
    names: list[str],
    ours: dict[str, Saved],
    right: dict[str, Saved],
    repeat: dict[str, Saved],
    bound: float,
) -> Iterator[str]:
    """Tensors count in groups, such as all of `shadow`, since a bias near zero has no scale."""
    groups: dict[str, list[str]] = {}
    for name in names:
        if right[name].kind == "extra":  # the live optimizer was compared at the resume
            groups.setdefault(name.partition(".")[0], []).append(name)
        elif (
            right[name].kind == "value"
            and sample_gap(repeat[name].sample, right[name].sample) <= bound
        ):
            groups[f"the value {name}"] = [name]
    for group in groups.values():
        actual, expected, repeated = (
            [x for name in group if name in each for x in each[name].sample]
            for each in (ours, right, repeat)
        )
        bounds = (bound, MULTIPLE * sample_gap(repeated, expected))
        if sample_gap(actual, expected) > max(*bounds, *(right[name].epsilon for name in group)):
            yield from group
