"""Compares global batches as sets of samples, however ranks and micro-batches share them out."""

from collections import defaultdict

from sameloss.common.state.fingerprints import MODULUS
from sameloss.suite.check.recording import Ranks, Recording


def marks(ranks: Ranks) -> set[str]:
    """Hash the samples of each input over all ranks. Ranks with the same share count once."""
    shares = defaultdict(set)
    for entry in ranks.values():
        for name, share in entry.batch.items():
            shares[name].add(share)
    sums = (map(sum, zip(*each, strict=True)) for each in shares.values())
    return {f"{total % MODULUS:x} {count}" for total, count in sums}


def constants(run: Recording) -> set[str]:
    """Find the inputs that are the same in all steps, such as positions, unless all are."""
    steps = [marks(ranks) for ranks in run.entries.values()]
    shared = set.intersection(*steps)
    return shared if any(each != shared for each in steps) else set()
