"""Compares what the resumed and the uninterrupted run saved after the same step."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sameloss.common.state.keys import Key, Kind
from sameloss.suite.check.differences import copies_of, differing
from sameloss.suite.check.recording import Entries, Form, Save, Saved, sort_of
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.rounding import drifted

# A background save may show a step later in one run than in another.
SHIFTS = (0, -1, 1)
# Where trainers keep a note of how they were started. That differs under another command.
SETTING = re.compile(
    r"(?<![a-z])(config|cfg|args|argv|hyper_parameters|hparams|zero_stage)(?![a-z])"
)


class Compared(NamedTuple):
    """An entry that both runs saved, or should have."""

    step: int
    path: str
    name: str
    form: Form
    kind: Kind
    differs: bool


def compare_saves(resume: Comparison) -> Iterator[Compared]:
    """Yield each entry that can be compared. Unless the bound is exact, floats may be rounded."""
    references, repeats = (_Saves(e.saves) for e in (resume.reference, resume.twin or resume.run))
    seen = {key.kind for key in resume.starts[0] if key.is_tensor} - {Kind.EXTRA}  # in memory
    is_judged = copies_of(_generators_apart(resume), resume.reference.steps)
    for save in (save for save in resume.run.saves if save.step <= resume.last_comparable):
        for path, ours in save.files.items():
            versions = references.versions(save, path)
            if not versions or not (repeated := repeats.versions(save, path)):
                continue
            right, *nearby = (each.files[name] for each, name in versions)
            repeat = repeated[0][0].files[repeated[0][1]]
            names = [n for n in right if (n in repeat) == (n in ours)]
            names = [n for n in names if n in ours or not resume.other_command]
            if not resume.lines_up:  # only a whole tensor is the same in both layouts
                is_whole = save.files.keys() == versions[0][0].files.keys()
                names = [n for n in names if is_whole and _are_alike(ours[n], right[n])]
            unsteady = {name for name in names if _mark(repeat, name) != _mark(ours, name)}
            tensors = {name for name in unsteady if right[name].form is Form.TENSOR}
            floats = {n for n in (tensors if resume.bound.is_exact else names) if right[n].sample}
            unseen = {name: right[name] for name in floats if right[name].kind not in seen}
            too_far = set(drifted(resume, save.step, (ours, unseen, repeat)))
            for name in names:
                form, kind = right[name].form, right[name].kind
                if resume.other_command and form is not Form.TENSOR and SETTING.search(name):
                    form = Form.RECORD
                differs = all(_mark(each, name) != _mark(ours, name) for each in (right, *nearby))
                # Paddle numbers its optimizer's names by how many layers a process has built.
                is_renamed = name not in ours and kind is Kind.OPTIMIZER
                if name in floats:
                    yield Compared(save.step, path, name, form, kind, name in too_far)
                # Bytes that differ anyway may hold a time, but then nothing has been compared.
                elif name not in unsteady or form is Form.BYTES:
                    differs = differs and not is_renamed and not is_judged(name, right[name])
                    yield Compared(save.step, path, name, form, kind, differs)


def _are_alike(ours: Saved, theirs: Saved) -> bool:
    return ours.form is Form.TENSOR and bool(ours.sample) and ours.shape == theirs.shape


def _generators_apart(resume: Comparison) -> set[Key]:
    """The generators that differ in memory, and are judged there."""
    keys = {k for a, b in resume.pairs for k in differing(a.end, b.end)}.union(resume.lost)
    return {key for key in keys if key.kind is Kind.RNG}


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
