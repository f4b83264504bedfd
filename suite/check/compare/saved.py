"""Compares what the resumed and the uninterrupted run saved after the same step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sameloss.common.referee.bounds import MULTIPLE
from sameloss.suite.check.compare.recording import Recording, Save, Saved
from sameloss.suite.check.compare.rounding import sample_gap

# A background save may show a step later in one run than in another.
LATENESS = 1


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
    run: Recording, reference: Recording, twin: Recording, bound: float, same_names: bool
) -> SavedDifference:
    """`bound` is the share by which tensors of floats may differ, or 0 for bit for bit."""
    found = SavedDifference()
    for save in run.saves:
        for path, (ours, *theirs) in _counterparts(save, reference.saves).items():
            repeats = _counterparts(theirs[0].save, twin.saves).get(theirs[0].path)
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
            changed += _beyond_rounding(floats, ours.entries, right, repeat, bound)
            found.changes += [Change(save.step, right[n].kind, path, n) for n in changed]
            found.tensors += sum(right[n].kind != "value" for n in {*steady, *floats})
            found.steps += [save.step] * bool(names and save.step not in found.steps)
    return found


class _File(NamedTuple):
    save: Save
    path: str

    @property
    def entries(self) -> dict[str, Saved]:
        return self.save.files[self.path]


def _counterparts(save: Save, others: Sequence[Save]) -> dict[str, list[_File]]:
    """For each file that has some: itself, then its versions in the other run, nearest first."""
    near = [each for each in others if abs(each.step - save.step) <= LATENESS]
    near.sort(key=lambda each: abs(each.step - save.step))
    found = {
        path: [_File(save, path), *(_File(each, path) for each in near if path in each.files)]
        for path in save.files
    }
    if near and near[0].step == save.step:  # a name may hold a time, or count the starts
        ours, theirs = sorted(save.files.keys() - near[0].files), near[0].files.keys() - save.files
        if len(ours) == len(theirs):
            for path, other in zip(ours, sorted(theirs), strict=True):
                found[path].append(_File(near[0], other))
    return {path: files for path, files in found.items() if files[1:]}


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
    for group in groups.values():
        actual, expected, repeated = (
            [x for name in group if name in each for x in each[name].sample]
            for each in (ours, right, repeat)
        )
        if sample_gap(actual, expected) > max(bound, MULTIPLE * sample_gap(repeated, expected)):
            yield from group
