"""Measures the gaps and bounds of one step's gradients, before and after clipping.

A clip that is written by hand goes unseen, so one side may show only its clipped gradients.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from sameloss.common.state.distances import distance, size
from sameloss.suite.check.against.bounds import Rounding
from sameloss.suite.check.against.pairing import Pairs
from sameloss.suite.check.against.replicas import Copies, copies, furthest
from sameloss.suite.check.against.values import CLEAR, NEAR
from sameloss.suite.check.probe.trace import CLIPPED, GRADIENTS, RankFacts, Trace

AT_LIMIT = 0.05  # how far the norms of two clipped sides may be apart if some replicas differ
UNCHANGED = 1e-5  # of a gradient: what a clip with nothing to do may change

Names = tuple[str, str]
Gaps = dict[Names, tuple[float, float, float]]  # each has the gap, the bound and the size


@dataclass(frozen=True)
class Gradients:
    original: Trace
    port: Trace
    twins: list[Trace]
    parameters: Pairs  # from the first layer to the last
    rounding: Rounding

    @cached_property
    def judged(self) -> tuple[str, Gaps]:
        """Pick the moment at which the gradients are compared. Unless both sides were seen to clip,
        it is enough that their optimizers get the same."""
        is_seen = self.original.clipped and self.port.clipped
        if (is_seen and self.are_clipped) or not _differ(self.unclipped):
            return GRADIENTS, self.unclipped
        if self.unseen_clip:
            return CLIPPED, self._rescaled(self.unseen_clip)
        return (GRADIENTS, self.unclipped) if _differ(self.clipped) else (CLIPPED, self.clipped)

    @cached_property
    def unclipped(self) -> Gaps:
        return self._gaps(GRADIENTS)

    @cached_property
    def clipped(self) -> Gaps:
        return self._gaps(CLIPPED)

    @cached_property
    def are_clipped(self) -> bool:
        return is_clipped(self.original) or is_clipped(self.port)

    @cached_property
    def unseen_clip(self) -> list[float]:
        """The factor on each rank of the port by which such a clip hides the wrong gradients.

        If both sides end at the same norm, both have clipped. One wrong gradient then scales all
        the others, and the last layers that are right show by how much."""
        is_at_limit = math.isclose(self.original.norm, self.port.norm, rel_tol=AT_LIMIT)
        if not is_at_limit or (self.original.clipped and self.port.clipped):
            return []
        factors = [self._factor(each) for each in self.port.ranks]
        near = max(UNCHANGED, self.rounding.fine_share)
        is_scaled = not all(math.isclose(each, 1, rel_tol=near) for each in factors)
        return factors if is_scaled and _differ(self._rescaled(factors)) else []

    def of(self, names: Names) -> tuple[Copies, Copies]:
        """Return a gradient's sketches on both sides, as they are judged."""
        moment = self.judged[0]
        ours, theirs = _at(self.original, moment, names[0]), _at(self.port, moment, names[1])
        if not self.unseen_clip:
            return ours, theirs
        replicas = self.port.replicas.get(moment_of(self.port, moment, names[1]), {}).get(names[1])
        holders = [each.ranks for each in replicas or ()] or [self.port.tensors[names[1]].ranks]
        factors = (self.unseen_clip[ranks[0]] for ranks in holders)
        return ours, [None if g is None else g / f for g, f in zip(theirs, factors, strict=True)]

    def ranks_apart(self, names: Names) -> list[int]:
        """List the port's ranks whose optimizers get another gradient than the original's."""
        gaps = self._gaps_by_rank(names[1], self.unseen_clip or [1.0] * len(self.port.ranks))
        return [rank for rank, gap in gaps.items() if gap > self.clipped[names][1]]

    def _gaps(self, moment: str) -> Gaps:
        ours, *twins = (
            {name: _at(trace, moment, name)[0] for name in trace.gradients}
            for trace in (self.original, *self.twins)
        )
        roots = {n: math.sqrt(math.prod(self.original.tensors[n].shape) or 1) for n in ours}
        largest = max((size(ours[name]) / roots[name] for name in ours), default=0.0)
        found = {}
        for name, other in self.parameters:
            if other not in self.port.gradients or not all(name in each for each in (ours, *twins)):
                continue
            if ours[name] is not None or self.port.gradients[other] is not None:
                moved, whole = (
                    [distance(ours[name], each[name]) for each in twins],
                    size(ours[name]),
                )
                bound = self.rounding.gradient(whole, moved, largest * roots[name])
                gap = furthest(_at(self.original, moment, name), _at(self.port, moment, other))
                found[name, other] = gap, bound, whole
        return found

    def _factor(self, rank: RankFacts) -> float:
        """Find the first factor in the backward pass that two layers share, or else the first."""
        factors = [
            (fit.factor, self.original.tensors[name].layer)
            for (name, other), (_, bound, _) in reversed(self.clipped.items())
            if (fit := rank.fits.get(other)) and fit.factor > 0
            if fit.size > CLEAR * bound and fit.rest <= fit.factor * bound
        ]
        near = max(NEAR, self.rounding.fine_share)
        shared = (
            factor
            for factor, layer in factors
            if any(math.isclose(factor, f, rel_tol=near) and at != layer for f, at in factors)
        )
        return next(shared, factors[0][0] if factors else 1.0)

    def _rescaled(self, factors: list[float]) -> Gaps:
        return {
            names: (max(self._gaps_by_rank(names[1], factors).values(), default=gap), bound, whole)
            for names, (gap, bound, whole) in self.clipped.items()
        }

    def _gaps_by_rank(self, name: str, factors: list[float]) -> dict[int, float]:
        return {
            rank: math.hypot((fit.factor / factor - 1) * fit.size, fit.rest / factor)
            for rank, (facts, factor) in enumerate(zip(self.port.ranks, factors, strict=True))
            if (fit := facts.fits.get(name))
        }


def is_clipped(trace: Trace) -> bool:
    """Whether a clip was seen to change the gradients."""
    clipped = trace.clipped.items()
    return any(distance(each, trace.gradients[n]) > UNCHANGED * size(each) for n, each in clipped)


def moment_of(trace: Trace, moment: str, name: str) -> str:
    """Where no clip was seen, a gradient is the same before and after clipping."""
    return GRADIENTS if moment == CLIPPED and name not in trace.clipped else moment


def _at(trace: Trace, moment: str, name: str) -> Copies:
    return copies(trace, moment_of(trace, moment, name), name)


def _differ(gaps: Gaps) -> bool:
    return any(not gap <= bound for gap, bound, _ in gaps.values())
