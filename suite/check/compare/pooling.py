"""What can be compared between two different commands, whose ranks and tensors do not line up."""

from collections.abc import Sequence
from dataclasses import replace

from sameloss.common.recording.history import Step
from sameloss.common.recording.state import kind_of
from sameloss.suite.check.probe import state_keys

BY_LAYOUT = (state_keys.BATCH, state_keys.INPUT, state_keys.SETTINGS)


def pooled(runs: Sequence[Sequence[Step]]) -> list[list[Step]]:
    """Keep only the fingerprints that all runs have, each combined over all ranks."""
    every = [[_pool(step) for step in run] for run in runs]
    filled = [steps for steps in every if steps]
    shared = set.intersection(
        *({key for step in steps for key in step.fingerprints} for steps in filled)
    )
    have_rates = all(steps[0].rate is not None for steps in filled)

    def cut(step: Step) -> Step:
        kept = {key: value for key, value in step.fingerprints.items() if key in shared}
        return replace(step, fingerprints=kept, rate=step.rate if have_rates else None)

    return [[cut(step) for step in steps] for steps in every]


def _pool(step: Step) -> Step:
    values: dict[str, set[str]] = {}
    found = {}
    for key, value in step.fingerprints.items():
        name = state_keys.name_of(key)
        if kind_of(key) == "rng":
            found[key] = value
        elif not state_keys.is_tensor(key) and name not in BY_LAYOUT and kind_of(key) != "mode":
            # A set, since stages and tensor-parallel ranks repeat one another.
            values.setdefault(name, set()).update(value.split(", "))
    if state_keys.ELEMENTS in values:
        values[state_keys.ELEMENTS] = {str(sum(map(int, values[state_keys.ELEMENTS])) % 2**64)}
    # Compare only the largest learning rate, to float32's precision, since the two commands may
    # group and store their learning rates differently.
    rate = step.rate and float(f"{step.rate:.6g}")
    if rate is not None:
        values[state_keys.RATES] = {str(rate)}
    found |= {f"{name}@": ", ".join(sorted(each)) for name, each in values.items()}
    return replace(step, rate=rate, fingerprints=found)
