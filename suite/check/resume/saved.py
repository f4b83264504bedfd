"""Compares what the resumed and the uninterrupted run saved after the same step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sameloss.common.state.distances import relative_distance
from sameloss.common.state.keys import Kind
from sameloss.suite.check.recording import Form, Recording, Save, Saved, sort_of
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.rounding import drift_bound, has_drifted

# A background save may show a step later in one run than in another.
SHIFTS = (0, -1, 1)
Entries = dict[str, Saved]


class Compared(NamedTuple):
    """An entry that both runs saved, or should have."""

    step: int
    path: str
    name: str
    saved: Saved
    differs: bool


def compare_saves(resume: Comparison, twin: Recording, is_exact: bool) -> Iterator[Compared]:
    """Yield each entry that can be compared. Unless it `is_exact`, floats may be rounded."""
    references, repeats = (_Saves(each.saves) for each in (resume.reference, twin))
    seen = {key.kind for key in resume.starts[0] if key.is_tensor} - {Kind.EXTRA}  # in memory
    for save in (each for each in resume.run.saves if each.files):
        bound = 0 if is_exact else drift_bound(resume.run, resume.reference, save.step)
        for path, ours in save.files.items():
            versions = references.versions(save, path)
            if not versions or not (repeated := repeats.versions(*versions[0])):
                continue
            right, *nearby = (each.files[name] for each, name in versions)
            repeat = repeated[0][0].files[repeated[0][1]]
            names = [n for n in right if n in repeat and (n in ours or not resume.other_command)]
            floats = {name for name in names if bound and right[name].sample}
            drifted = set(_drifted(sorted(floats), (ours, right, repeat), bound, seen))
            for name in names:
                saved = right[name]
                # Paddle numbers its optimizer's names by how many layers a process has built.
                is_renamed = name not in ours and saved.kind is Kind.OPTIMIZER
                differs = all(_mark(each, name) != _mark(ours, name) for each in (right, *nearby))
                if name in floats:
                    yield Compared(save.step, path, name, saved, name in drifted)
                # Bytes that differ anyway may hold a time, but then nothing has been compared.
                elif _mark(repeat, name) == saved.fingerprint or saved.form is Form.BYTES:
                    yield Compared(save.step, path, name, saved, differs and not is_renamed)


class _Saves:
    def __init__(self, saves: Sequence[Save]) -> None:
        self._by_step = {save.step: save for save in saves}
        paths = Counter(path for save in saves for path in save.paths)
        sorts = Counter(map(sort_of, paths.elements()))
        # A file with its step in its name is the same save, however late it shows.
        self._numbered = {p: s for s in saves for p in s.files if paths[p] == 1 < sorts[sort_of(p)]}

    def versions(self, save: Save, path: str) -> list[tuple[Save, str]]:
        """Find this run's version of another run's file, and then those that could be it too."""
        if path in self._numbered:
            return [(self._numbered[path], path)]
        same, *near = (self._by_step.get(save.step + shift) for shift in SHIFTS)
        found = [(each, path) for each in near if each and path in each.files]
        if same and path in same.files:
            return [(same, path), *found]
        if same:  # a name may hold a time, or count the starts
            ours, theirs = sorted(save.files.keys() - same.files), same.files.keys() - save.files
            if len(ours) == len(theirs):
                return [(same, sorted(theirs)[ours.index(path)])]
        # Another step's file can only confirm a match.
        entries = save.files[path]
        return [
            (other, path)
            for other, _ in found
            if all(_mark(other.files[path], name) == _mark(entries, name) for name in entries)
        ]


def _mark(entries: Entries, name: str) -> str | None:
    return entries[name].fingerprint if name in entries else None


def _drifted(
    names: list[str], files: tuple[Entries, ...], bound: float, seen: set[Kind]
) -> Iterator[str]:
    """Tensors count in groups, such as all of `shadow`, since a bias near zero has no scale."""
    _, right, repeat = files
    groups: dict[tuple[Form, str], list[str]] = {}
    for name in names:
        form = right[name].form
        if form is Form.TENSOR and right[name].kind not in seen:
            groups.setdefault((form, name.partition(".")[0]), []).append(name)
        elif (
            form is Form.VALUE
            and relative_distance(repeat[name].sample, right[name].sample) <= bound
        ):
            groups[form, name] = [name]
    for group in groups.values():
        samples = [[x for n in group if n in each for x in each[n].sample] for each in files]
        if has_drifted(samples, max(bound, *(right[name].epsilon for name in group))):
            yield from group
