"""Tells an activation that is only arranged otherwise from one that is wrong.

A port may hold an activation as partial sums, or with its heads or experts in another order. Such a
gap is large, and it closes again. A mistake of that size does not.
"""

from collections.abc import Collection, Sequence

from sameloss.suite.check.against.calls import Call
from sameloss.suite.check.against.places import BATCH, INPUT, OUTPUT, Place, TracedStep

LARGE = 0.01  # of the value
FORWARD = (BATCH, INPUT, OUTPUT)

Spot = tuple[str, tuple[str, str]]  # the stage and the names of a place


def rearranged(step: TracedStep, places: Sequence[Place], known: Collection[Spot]) -> set[Spot]:
    """Find the places whose gap closes: in the output of a layer around them, or in the gradients.
    `known` has those of earlier steps."""
    if not (step.is_pooled or step.pairing.arrangements):
        return set()
    agreeing = {
        place.calls.original
        for place in places
        if place.calls and place.stage == OUTPUT and not (place.differs or place.is_noise)
    }
    gradients = [each for each in step.gradients() if not each.is_noise]
    is_harmless = bool(gradients) and not any(each.differs for each in gradients)

    def closes(call: Call | None) -> bool:
        return call is not None and (call in agreeing or closes(call.parent))

    return {
        spot(place)
        for place in places
        if place.calls and place.differs and place.gap > LARGE * place.size
        if is_harmless or spot(place) in known or closes(place.calls.original) or is_partial(place)
    }


def is_partial(place: Place) -> bool:
    """Whether it is an output that the ranks have yet to sum."""
    return place.stage == OUTPUT and bool(place.values and place.values.shares(place.bound))


def spot(place: Place) -> Spot:
    return place.stage, place.names
