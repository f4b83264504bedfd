"""The versions and settings of a run, and which of them differ from a baseline's."""

from collections import defaultdict

import sameloss
from sameloss.common.wording import abridged
from sameloss.suite.check.against.bounds import coarsest_rounding
from sameloss.suite.check.against.messages import contrasted
from sameloss.suite.check.against.places import TracedStep
from sameloss.suite.check.baseline.contents import Baseline
from sameloss.suite.check.recording import Recording

MOST_SETTINGS = 8  # of layers and optimizers, in one verdict


def of(run: Recording) -> dict[str, str]:
    """List what the ranks say of themselves, and how they share the work."""
    values = defaultdict(set)
    for entry in run.first.values():
        for name, value in entry.environment.items():
            values[name].add(value)
    return {name: ", ".join(sorted(each)) for name, each in values.items()} | {
        "precision": coarsest_rounding(run).dtype,
        "ranks": str(run.world),
        "pipeline stages": str(run.traces[0].stages),
        "micro-batches": str(run.traces[0].passes),
        "sameloss": sameloss.__version__,
    }


def differing(baseline: Baseline, run: Recording) -> list[str]:
    """Word those that differ. Each framework has settings that the other lacks."""
    ours, theirs = baseline.environment, of(run)
    is_alike = baseline.model.framework == run.traces[0].framework
    names = (name for name in ours | theirs if is_alike or (name in ours and name in theirs))
    values = ((name, ours.get(name, "none"), theirs.get(name, "none")) for name in names)
    return [f"{name}: {a} in the baseline, {b} now" for name, a, b in values if a != b]


def differing_settings(step: TracedStep) -> list[str]:
    """Word the settings of layers and optimizers that differ, each once."""
    original, new = step.original, step.port
    pairs = [(a, original.rules.get(a), new.rules.get(b)) for a, b in step.pairing.tensors]
    # In another layout, or another framework, a layer's own settings differ by right.
    if len(original.ranks) == len(new.ranks) and original.framework == new.framework:
        layers = step.pairing.layers | {n: n for n in original.layers if n in new.layers}
        pairs += [
            (a, original.layers[a].settings, new.layers[b].settings) for a, b in layers.items()
        ]
    owners = defaultdict(list)
    for name, ours, theirs in pairs:
        for contrast in contrasted(ours or {}, theirs or {}).values():
            owners[contrast].append(f"`{name}`" if name else "the model")
    lines = [f"{abridged(names)}: {contrast}" for contrast, names in owners.items()]
    more = [f"and {len(lines) - MOST_SETTINGS} more"] if lines[MOST_SETTINGS:] else []
    return lines[:MOST_SETTINGS] + more
