"""What can be compared between two different commands, whose ranks and tensors do not line up."""

from collections.abc import Sequence
from dataclasses import replace

from sameloss.common.history import Step
from sameloss.common.state import kind_of
from sameloss.suite.check import marks
from sameloss.suite.check.journal import Life


def pooled(lives: Sequence[Life]) -> list[Life]:
    """The lives with only those marks that all have, each taken over all ranks together."""
    every = [[_pool(step) for step in life.steps] for life in lives]
    filled = [steps for steps in every if steps]
    shared = set.intersection(*({key for step in steps for key in step.marks} for steps in filled))
    rated = all(steps[0].rate is not None for steps in filled)

    def cut(step: Step) -> Step:
        kept = {key: mark for key, mark in step.marks.items() if key in shared}
        return replace(step, marks=kept, rate=step.rate if rated else None)

    return [
        replace(life, history=replace(life.history, steps=[cut(step) for step in steps]))
        for life, steps in zip(lives, every, strict=True)
    ]


def _pool(step: Step) -> Step:
    values: dict[str, set[str]] = {}
    found = {}
    for key, mark in step.marks.items():
        name = marks.name_of(key)
        if kind_of(key) == "rng":
            found[key] = mark
        elif not marks.is_tensor(key) and name not in (marks.BATCH, marks.SETTINGS):
            # A set, since stages and tensor-parallel ranks repeat one another.
            values.setdefault(name, set()).update(mark.split(", "))
    if marks.ELEMENTS in values:
        values[marks.ELEMENTS] = {str(sum(map(int, values[marks.ELEMENTS])) % 2**64)}
    # The largest rate, to float32's digits: the two may group and hold their rates otherwise.
    rate = step.rate and float(f"{step.rate:.6g}")
    if rate is not None:
        values[marks.RATES] = {str(rate)}
    found |= {f"{name}@": ", ".join(sorted(each)) for name, each in values.items()}
    return replace(step, rate=rate, marks=found)
