"""The exact hashes that a baseline keeps of each step. They do not depend on any tensor's name."""

from collections import defaultdict

from sameloss.common.state.fingerprints import MODULUS, digest
from sameloss.common.state.keys import Role
from sameloss.suite.check.recording import Ranks, Recording
from sameloss.suite.check.resume import batches

# Data may come from these, and dropout's masks do not.
HOST_GENERATORS = ("Python", "NumPy")


def of_steps(run: Recording) -> list[tuple[float, str]]:
    """List each step's loss, with the hash of its state. Identical runs have the same list."""
    return [(step.loss, _of_state(run.entries[step.number])) for step in run.steps]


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


def _of_state(ranks: Ranks) -> str:
    """Hash the fingerprints of the whole weights, buffers and optimizers' tensors."""
    shards = defaultdict(set)  # a set, so that equal replicas count once
    for entry in ranks.values():
        buffers = {key: mark for key, mark in entry.after.items() if key.role is Role.BUFFER}
        for moment, state in enumerate((entry.before | buffers, entry.left)):
            for key, mark in state.items():
                if key.is_updated or key.role is Role.BUFFER:
                    shards[moment, key].add(int(mark.split()[0], 16))
    wholes = sorted((moment, sum(own) % MODULUS) for (moment, _), own in shards.items())
    return digest(repr(wholes).encode())
