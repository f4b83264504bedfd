"""Finds files of tensors that only one of two runs writes or keeps, such as a best model."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from sameloss.common.state.keys import Kind
from sameloss.suite.check.recording import Recording, sort_of
from sameloss.suite.check.resume.comparison import Comparison
from sameloss.suite.check.resume.saved import SHIFTS

Write = tuple[int, str]  # a step, and the path of a file that was saved after it


class LoneFile(NamedTuple):
    step: int
    path: str
    how: str  # "extra", "missing" or "deleted", in the resumed run
    is_certain: bool  # or noise, timing or another interval between saves may explain it
    kind: Kind = Kind.EXTRA


def lone_files(resume: Comparison, fresh: Recording) -> Iterator[LoneFile]:
    """Yield the files in which the resumed run's folder goes another way."""
    run, reference, twin = resume.run, resume.reference, resume.twin or resume.run
    first, last = run.numbers[0], run.numbers[-1]
    end = run.signalled or (last if run.halted else math.inf)
    entries = (
        e for each in (run, reference, twin) for r in each.entries.values() for e in r.values()
    )
    in_background = any(entry.new_threads for entry in entries)
    ours, theirs, repeats = (
        [write for write in _writes(each) if first <= write[0] < end]
        for each in (run, reference, twin)
    )
    sorts = Counter(sort for _, sort in _by_sort(_writes(reference)))
    done = [write for each in resume.earlier for write in _writes(each)]
    # Before its first step, a resumed run may do again what followed the step before.
    later_sorts = sorts.keys() - map(sort_of, fresh.first_files)
    again = [(first - 1, path) for path in sorted(run.first_files) if sort_of(path) in later_sorts]
    extra = _lacking(again, _writes(reference), False) + _lacking(ours, theirs, in_background)
    missing = _lacking(_lacking(theirs, ours, in_background), done, in_background, shifts=(0,))

    # What differs between two resumes goes by the clock, or by noise.
    unsteady = {sort for _, sort in set(_by_sort(ours)) ^ set(_by_sort(repeats))}
    renamed = Counter(step for step, _ in extra) & Counter(step for step, _ in missing)
    most = max(sorts.values(), default=0)
    checkpoint = {sort for sort, count in sorts.items() if count == most}
    is_exact = resume.bound.is_exact and not resume.other_command and not in_background
    for how, writes in (("extra", extra), ("missing", missing)):
        for step, group in groupby(writes, key=lambda write: write[0]):
            paths = [path for _, path in group]
            is_checkpoint = checkpoint <= set(map(sort_of, paths))
            if len(paths) > renamed[step] and not (is_checkpoint and in_background):
                steady = (path for path in paths if sort_of(path) not in unsteady)
                yield from (LoneFile(step, p, how, is_exact and not is_checkpoint) for p in steady)

    saves_alike = not (
        extra or missing or in_background or any(e.signalled for e in resume.earlier)
    )
    if saves_alike and last == reference.numbers[-1]:
        gone = {path for _, path in (*done, *ours)} & reference.kept - twin.kept - run.kept
        yield from (LoneFile(last, path, "deleted", is_exact) for path in sorted(gone))


def _writes(run: Recording) -> list[Write]:
    return [(save.step, path) for save in run.saves for path in save.with_tensors]


def _by_sort(writes: Iterable[Write]) -> list[Write]:
    return [(step, sort_of(path)) for step, path in writes]


def _lacking(
    writes: list[Write], others: list[Write], at_any_step: bool, shifts: Iterable[int] = SHIFTS
) -> list[Write]:
    """List the writes that have no counterpart. Each of the others stands for one at most."""
    free = Counter(_by_sort(others))
    if at_any_step:
        sorts = {sort for _, sort in free}
        return [(step, path) for step, path in writes if sort_of(path) not in sorts]
    for shift in shifts:
        left = []
        for step, path in writes:
            free[step + shift, sort_of(path)] -= 1
            left += [(step, path)] if free[step + shift, sort_of(path)] < 0 else []
        writes = left
    return writes
