"""The exact hashes that a baseline keeps of each step. They do not depend on any tensor's name."""

from collections import defaultdict
from collections.abc import Iterable

from sameloss.common.state.fingerprints import MODULUS, digest
from sameloss.common.state.keys import Role
from sameloss.suite.check.probe.log import State
from sameloss.suite.check.recording import Ranks, Recording
from sameloss.suite.check.resume import batches

# Data may come from these, and dropout's masks do not.
HOST_GENERATORS = ("Python", "NumPy")


def of_steps(run: Recording) -> list[tuple[str, float]]:
    """List the state that each step starts from, with its loss."""
    return [(_of_start(run.entries[step.number]), step.loss) for step in run.steps]


def of_end(run: Recording) -> str:
    """Hash the state after the last step."""
    entries = run.entries[run.numbers[-1]].values()
    return _of_tensors(entry.after | entry.left for entry in entries if entry.left)


def of_batches(run: Recording) -> list[list[str]]:
    """Hash the samples of each input, in each step."""
    constants = batches.constants(run)
    return [sorted(batches.marks(ranks) - constants) for ranks in run.entries.values()]


def of_generators(ranks: Ranks) -> str:
    """Hash the states from which the framework draws in a step."""
    marks = [
        mark
        for entry in ranks.values()
        for state in entry.micro_batches
        for key, mark in state.items()
        if key.role is Role.GLOBAL_GENERATOR and key.name not in HOST_GENERATORS
    ]
    return digest(" ".join(marks).encode())


def _of_start(ranks: Ranks) -> str:
    entries = (entry for entry in ranks.values() if entry.before)
    return _of_tensors(entry.before | next(iter(entry.micro_batches), {}) for entry in entries)


def _of_tensors(ranks: Iterable[State]) -> str:
    """Hash the fingerprints of the whole weights, buffers and optimizers' tensors, if any."""
    shards = defaultdict(set)  # a set, so that equal replicas count once
    for state in ranks:
        for key, mark in state.items():
            if key.is_updated or key.role is Role.BUFFER:
                shards[key].add(int(mark.split()[0], 16))
    wholes = sorted(sum(each) % MODULUS for each in shards.values())
    return digest(repr(wholes).encode()) if wholes else ""
