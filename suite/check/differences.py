"""What it means for two recorded steps to differ."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from sameloss.common.state.keys import Key, Kind, Role
from sameloss.suite.check.probe.log import ELEMENTS, RATES, State
from sameloss.suite.check.recording import ALL_RANKS, Saved, Step

Pair = tuple[Step, Step]  # a step, and the one that it should equal
# A difference in these is one of the training itself. Any other may only lead to one.
_TRAINING = (
    Role.BATCH, Role.INPUT, Role.LEARNING_RATE, Role.LOSS_SCALE, Role.UPDATE_COUNT,
    Role.HYPERPARAMETER,
)  # fmt: skip
# A search finds these objects, and may do so in one run and not in another.
_FOUND = (Kind.RNG, Kind.SCHEDULER, Kind.SCALER, Kind.MODE)
_BY_LAYOUT = (Role.BATCH, Role.INPUT, Role.SETTINGS, Role.MODE, Role.FROZEN)


def may_be_rebuilt(key: Key) -> bool:
    """Whether a right trainer may build it anew, so that it differs for a while."""
    is_a_second_models = key.kind is Kind.PARAMETERS and bool(key.model)
    return is_a_second_models or key.role in (Role.UNSAVED_BUFFER, Role.HOOK)


def is_training(key: Key) -> bool:
    """Whether a difference here means that the training already differs."""
    return not may_be_rebuilt(key) if key.is_tensor else key.role in _TRAINING


def differing(ours: State, theirs: State) -> list[Key]:
    """List the keys whose values differ, or that one side lacks although it must have them."""
    return [
        key
        for key in theirs | ours
        if ours.get(key) != theirs.get(key)
        and ((key in ours and key in theirs) or not _may_be_unseen(key))
    ]


def changing(steps: Iterable[Step]) -> set[Key]:
    """Collect the keys whose values change during these steps."""
    return {k for a, b in pairwise(steps) for k in b.end if a.end.get(k, b.end[k]) != b.end[k]}


def copies_of(generators: Collection[Key], steps: Iterable[Step]) -> Callable[[str, Saved], bool]:
    """Make the test of whether a saved entry, given with its name, holds one of these generators.

    A file does not say which generator it holds, so only a name or a fingerprint can tell."""
    states = [state for step in steps for state in (step.start, step.end)]
    known = {state[key] for state in states for key in generators if key in state}
    known |= {key.name.lower() for key in generators}

    def is_copy(name: str, saved: Saved) -> bool:
        words = re.split(r"[\W_]", name.lower())
        return saved.kind is Kind.RNG and not known.isdisjoint([saved.fingerprint, *words])

    return is_copy


def relative_gap(step: Step, right: Step) -> float:
    """Measure the gap between two losses, as a share of the right one."""
    gap = abs(step.loss - right.loss)
    return gap and (gap / abs(right.loss) if right.loss and math.isfinite(gap) else math.inf)


def paired(ours: Iterable[Step], theirs: Iterable[Step]) -> list[Pair]:
    """Pair the steps that have the same number. They keep their tensors only if both have them."""
    by_number = {step.number: step for step in theirs}
    pairs = ((step, by_number[step.number]) for step in ours if step.number in by_number)
    return [(a, b) if a.is_whole and b.is_whole else (_bare(a), _bare(b)) for a, b in pairs]


def pooled(ours: Iterable[Step], theirs: Iterable[Step]) -> list[Pair]:
    """Pair them with only the state that can be compared when ranks and tensors do not line up."""
    runs = [[step._replace(end=pool(step.end)) for step in run] for run in (ours, theirs)]
    shared = set.intersection(*({key for step in run for key in step.end} for run in runs))
    return paired(*([step.only(shared.__contains__) for step in run] for run in runs))


def _bare(step: Step) -> Step:
    bare = step.only(lambda key: not key.is_tensor or key.kind is Kind.EXTRA)
    return bare._replace(is_whole=False)


def _may_be_unseen(key: Key) -> bool:
    is_found = key.kind in _FOUND and key.role is not Role.LEARNING_RATE
    # No hook sees the input of a CUDA graph's replay.
    return is_found or may_be_rebuilt(key) or key.role is Role.INPUT


def pool(state: State) -> State:
    """Keep the counters, rates and generators. Only the last stay apart for each rank."""
    values: dict[Key, set[str]] = {}  # sets, since stages and tensor-parallel ranks repeat others
    for key, value in state.items():
        if not key.is_tensor and key.role not in _BY_LAYOUT and key.kind is not Kind.RNG:
            values.setdefault(key._replace(rank=ALL_RANKS), set()).update(value.split(", "))
    if (key := ELEMENTS._replace(rank=ALL_RANKS)) in values:
        values[key] = {str(sum(map(int, values[key])) % 2**64)}
    # Two commands may group their learning rates differently, and keep them in float32.
    if (key := RATES._replace(rank=ALL_RANKS)) in values:
        values[key] = {f"{max(map(float, values[key])):.6g}"}
    generators = {key: value for key, value in state.items() if key.kind is Kind.RNG}
    return generators | {key: ", ".join(sorted(each)) for key, each in values.items()}
