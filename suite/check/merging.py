"""Merges the probe's logs of all the ranks of a run."""

from pathlib import Path

from sameloss.common.errors import UsageError, require
from sameloss.common.recording.history import History, Step
from sameloss.suite.check.compare.recording import Recording
from sameloss.suite.check.probe.log import read_entries, sources
from sameloss.suite.check.probe.state_keys import at_rank


def read_recording(label: str, folder: Path, halted: bool) -> Recording:
    """Read one run. A step's loss is the mean over the ranks that have one."""
    found = sources(folder)
    logs = {source.rank: read_entries(source.path) for source in found}
    require(len(logs) == len(found), "had several processes call the probe as the same rank")
    numbers = {rank: [entry.step for entry in entries] for rank, entries in logs.items()}
    made = {number for own in numbers.values() for number in own}
    for rank, own in numbers.items():
        if lacking := made.difference(own):
            raise UsageError(f"called the probe at step {min(lacking)}, but not on rank {rank}")
    history = History()
    types: set[str] = set()
    for entries in zip(*logs.values(), strict=True):
        losses = [entry.loss for entry in entries if entry.loss is not None]
        require(losses, f"gave the probe no loss at step {entries[0].step}, on any rank")
        # Averaging equal values could round them, in a way that depends on the number of ranks.
        loss = losses[0] if len(set(losses)) == 1 else sum(losses) / len(losses)
        rate = max((entry.rate for entry in entries if entry.rate is not None), default=None)
        fingerprints = {
            at_rank(name, rank): value
            for rank, entry in zip(logs, entries, strict=True)
            for name, value in entry.fingerprints.items()
        }
        history.steps.append(Step(entries[0].step, loss, rate, fingerprints=fingerprints))
        types.update(*(entry.types for entry in entries))
    world = max((source.world for source in found), default=1)
    return Recording(label, history, halted, tuple(logs), world, frozenset(types))
