"""Recognises a gap that comes from the frameworks themselves. See docs/findings.md."""

import math

from sameloss.common.state.distances import distance
from sameloss.suite.check.against.places import BUFFER, OUTPUT, Place, TracedStep

VARIANCE = (
    "The frameworks differ here: BatchNorm's running variance takes a batch's variance over n - 1 "
    "in Torch, and over n in Paddle. Training is the same, but evaluation is not.\n"
    "To remove the difference, use the BatchNorm of docs/porting.md in Paddle. To accept it, add "
    "--ignore running_var."
)
PADDING = (
    "The frameworks differ here: for `padding_idx`, Torch's Embedding returns the row that it "
    "holds, and Paddle's returns zeros.\nTo remove the difference, set that row to zero in Torch."
)


def explanation(step: TracedStep, place: Place) -> str:
    if step.original.framework == step.port.framework:
        return ""
    if place.stage == BUFFER and place.names[0].endswith("running_var"):
        return VARIANCE if _is_bessel(step, place) else ""
    if place.stage == OUTPUT:
        sides = zip((step.original, step.port), place.names, strict=True)
        rows = {trace.layers[name].settings.get("padding_idx") for trace, name in sides}
        return PADDING if len(rows) == 1 and None not in rows else ""
    return ""


def _is_bessel(step: TracedStep, place: Place) -> bool:
    """Whether the factor n / (n - 1) accounts for the whole gap of this step."""
    (ours, theirs), original, port = place.names, step.original, step.port
    layer, (channels, *_) = original.tensors[ours].layer, original.tensors[ours].shape
    momentum = original.layers[layer].settings.get("momentum")
    inputs = [e.values[0] for e in original.events if e.layer == layer and e.values and e.leaves]
    if not inputs or momentum is None or (count := math.prod(inputs[0].shape) / channels) < 2:
        return False
    kept = (1 - momentum) ** (len(inputs) * original.passes)
    added = original.after[ours] - kept * original.before[ours]
    other = port.after[theirs] - kept * port.before[theirs]
    factor = count / (count - 1)
    gaps = (distance(added, other * factor), distance(added * factor, other))
    return min(gaps) <= factor * place.bound
