"""Finds files of tensors that only one of two runs writes or keeps, such as a best model."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sameloss.suite.check.compare.saved import LATENESS
from sameloss.suite.check.recording import Recording, Save, sort_of


class Write(NamedTuple):
    step: int
    path: str

    @property
    def sort(self) -> str:
        return sort_of(self.path)


class Unmatched(NamedTuple):
    text: str
    write: Write
    is_certain: bool  # or a right trainer may do it, such as by counting its saves from its start


def unmatched_files(
    run: Recording, reference: Recording, twin: Recording, earlier: Sequence[Recording]
) -> Iterator[Unmatched]:
    """`earlier` are the runs that wrote to the resumed one's folder before it."""
    first, last = run.numbers[0], run.numbers[-1]
    end = run.signalled or (last if run.halted else math.inf)
    in_background = any(each.has_new_threads for each in (run, reference, twin))
    ours, theirs, repeats = (
        [write for write in _writes(each.saves) if first <= write.step < end]
        for each in (run, reference, twin)
    )
    # Before its first step, a resumed run may do again what followed the step before.
    known = {write.sort for write in _writes(reference.saves)} - {*map(sort_of, twin.first_files)}
    again = [Write(first - 1, path) for path in run.first_files if sort_of(path) in known]
    done = [write for each in earlier for write in _writes(each.saves)]
    extra = _lacking(ours, theirs, in_background) + _lacking(again, _writes(reference.saves), False)
    missing = _lacking(_lacking(theirs, ours, in_background), done, in_background, lateness=0)
    # Whatever differs between the uninterrupted runs goes by the clock, or by noise.
    unsteady = {write.sort for write in set(_by_sort(theirs)) ^ set(_by_sort(repeats))}
    renamed = Counter(w.step for w in extra) & Counter(w.step for w in missing)

    counts = Counter(write.sort for write in _writes(reference.saves))
    checkpoint = {sort for sort, count in counts.items() if count == max(counts.values())}
    for writes, only in ((extra, "resumed"), (missing, "uninterrupted")):
        at_step: dict[int, list[Write]] = {}
        for write in writes:
            at_step.setdefault(write.step, []).append(write)
        for step, alone in at_step.items():
            is_checkpoint = checkpoint <= {write.sort for write in alone}
            steady = [write for write in alone if write.sort not in unsteady]
            if steady and len(alone) > renamed[step] and not (is_checkpoint and in_background):
                text = f"only the {only} run writes {steady[0].path} after step {step}"
                yield Unmatched(text, steady[0], not is_checkpoint and not in_background)

    has_same_saves = not (extra or missing or in_background or any(e.signalled for e in earlier))
    if has_same_saves and last == reference.numbers[-1]:
        written = {write.path for write in (*done, *ours)}
        for path in sorted(written & reference.kept & twin.kept - run.kept):
            text = f"the resumed run deletes {path}, which the uninterrupted one keeps"
            yield Unmatched(text, Write(last, path), is_certain=True)


def _writes(saves: Iterable[Save]) -> list[Write]:
    return [Write(save.step, path) for save in saves for path in save.with_tensors]


def _by_sort(writes: Iterable[Write]) -> list[Write]:
    return [Write(write.step, write.sort) for write in writes]


def _lacking(
    writes: list[Write], others: list[Write], at_any_step: bool, lateness: int = LATENESS
) -> list[Write]:
    """The writes that have no counterpart. Each of the others stands for one write at most."""
    if at_any_step:
        sorts = {each.sort for each in others}
        return [write for write in writes if write.sort not in sorts]
    free = Counter(_by_sort(others))
    for shift in sorted(range(-lateness, lateness + 1), key=abs):
        left = []
        for write in writes:
            if free[other := Write(write.step + shift, write.sort)]:
                free[other] -= 1
            else:
                left.append(write)
        writes = left
    return writes
