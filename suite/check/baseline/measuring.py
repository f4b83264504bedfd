"""Measures the bounds that a baseline keeps, from runs that start with perturbed weights.

They are those of `--against`, but for the updates: no run gets another's gradients here. Adam moves
a weight by its whole learning rate even if the gradient is nearly zero, so rounding can turn that
move round. One coarse run would show such a flip only every second time. So there are two, whose
weights move in opposite directions, and a gradient that is nearly zero flips in one of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sameloss.common.state.distances import distance, size
from sameloss.suite.check.against.bounds import COARSE_MULTIPLE, EPSILON, Rounding
from sameloss.suite.check.against.calls import calls_of
from sameloss.suite.check.against.pairing import pair
from sameloss.suite.check.against.places import TracedStep
from sameloss.suite.check.probe.trace import CLIPPED, Trace, Value

# In 16 bits the coarse runs move no further than rounding does, so they may miss a few flips.
UNSEEN_FLIPS = 9


@dataclass(frozen=True)
class Bounds:
    """Those of one traced step."""

    original: Trace
    fine: Trace
    coarse: Sequence[Trace]
    rounding: Rounding

    def start(self, name: str) -> float:
        """Another processor may round the same random numbers in another way."""
        return self.rounding.smooth(size(self.original.before[name]), 0, 0)

    def gradient(self, moment: str, name: str) -> float | None:
        if self.original.gradients[name] is None:
            return 0.0
        backwards = (step.backward for step in self._steps)
        gaps = (each.clipped if moment == CLIPPED else each.unclipped for each in backwards)
        return _widest([each[name, name][1] if (name, name) in each else None for each in gaps])

    def after(self, name: str) -> float | None:
        """Bound a buffer, or the update of a parameter."""
        floor = _widest([each.get(name) for each in self._bounds_given_the_gradient])
        if floor is None or self.original.tensors[name].is_buffer:
            return floor
        traces = (self.original, self.fine, *self.coarse)
        if not all(name in each.before and name in each.after for each in traces):
            return None
        ours, *others = (each.after[name] - each.before[name] for each in traces)
        fine, *coarse = (distance(ours, each) for each in others)
        measured = max(self.rounding.multiple * fine, COARSE_MULTIPLE * max(coarse))
        return _widest([floor + measured + self._unseen_flips(name)])

    def activation(self, index: int, at: int) -> float | None:
        """Bound one value of the event with that index."""
        ours = self.original.events[index].values[at]
        others = [each.get(self._keys.get(index), [])[at : at + 1] for each in self._activations]
        if not all(each and each[0].shape[-1:] == ours.shape[-1:] for each in others):
            return None
        fine, *coarse = (distance(ours.sketch, each[0].sketch) for each in others)
        whole, is_first = size(ours.sketch), not self.original.index
        bound = self.rounding.smooth(whole * ours.is_float, fine if is_first else None, max(coarse))
        return _widest([bound, EPSILON * whole])  # the sums of integers are rounded too

    def _unseen_flips(self, name: str) -> float:
        rule = self.original.rules.get(name, {})
        divides_by_the_gradient = "epsilon" in rule
        if divides_by_the_gradient and self.rounding.coarse_share == self.rounding.fine_share:
            return math.sqrt(UNSEEN_FLIPS) * 2 * abs(float(rule.get("learning rate", 0)))
        return 0.0

    @cached_property
    def _steps(self) -> list[TracedStep]:
        """Compare the step with itself, as `--against` would with each of the coarse runs."""
        ours, fine = self.original, None if self.original.index else self.fine
        first = TracedStep(ours, ours, fine, self.coarse[0], pair(ours, ours), self.rounding)
        return [replace(first, coarse=each) for each in self.coarse]

    @cached_property
    def _bounds_given_the_gradient(self) -> list[dict[str, float]]:
        return [{p.names[0]: p.bound for p in (*s.updates(), *s.buffers())} for s in self._steps]

    @cached_property
    def _keys(self) -> dict[int, object]:
        return _keys_of(self.original)

    @cached_property
    def _activations(self) -> list[dict[object, list[Value]]]:
        return [
            {key: trace.events[index].values for index, key in _keys_of(trace).items()}
            for trace in (self.fine, *self.coarse)
        ]


def _keys_of(trace: Trace) -> dict[int, object]:
    """Name each event in a way that holds in another run, which may skip a call."""
    calls = calls_of(trace)
    return {index: (call.key, end) for call in calls for end, index in enumerate(call.span)}


def _widest(bounds: Sequence[float | None]) -> float | None:
    """A bound that is not finite would let anything pass, so it counts as not measured."""
    measured = [each for each in bounds if each is not None and math.isfinite(each)]
    return max(measured) if len(measured) == len(bounds) else None
