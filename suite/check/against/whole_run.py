"""What is compared at every step, also past the traced ones: loss, batch and learning rates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.keys import Role
from sameloss.suite.check.against.bounds import Rounding, epsilon
from sameloss.suite.check.against.messages import SETTING_ROUNDING
from sameloss.suite.check.against.places import LOSS, Place
from sameloss.suite.check.differences import pooled
from sameloss.suite.check.ignoring import Ignoring
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.repeatability import MULTIPLES


@dataclass(frozen=True)
class WholeRun:
    original: Recording
    port: Recording
    fine: Recording
    coarse: Recording
    rounding: Rounding
    rtol: float | None
    is_ignored: Ignoring

    @property
    def is_split(self) -> bool:
        """Whether the two may spread a step over ranks or micro-batches in other ways. Then only a
        guess relates their losses, and a gap in those fails nothing by itself."""
        return len(set(self._splits)) > 1 or self.original.world > 1

    @property
    def _splits(self) -> list[tuple[int, int]]:
        return [(run.world, run.traces[0].passes) for run in (self.original, self.port)]

    @cached_property
    def _factor(self) -> float:
        """Guess the factor between a sum and a mean of losses, from the first step."""
        counts = [world * max(passes, 1) if self.is_split else 1 for world, passes in self._splits]
        shares = [[n for n in range(1, each + 1) if not each % n] for each in counts]
        factors = (
            a**x * b**y for a in shares[0] for b in shares[1] for x in (1, -1) for y in (1, -1)
        )
        ours, theirs = self.original.steps[0].loss, self.port.steps[0].loss
        return min(factors, key=lambda factor: abs(theirs * factor - ours))

    @cached_property
    def losses(self) -> dict[int, Place]:
        """Pair the losses by step, until rounding alone may change the whole loss."""
        if self.is_ignored.word(LOSS):
            return {}
        shift = self.port.numbers[0] - self.original.numbers[0]
        theirs = {step.number - shift: step.loss * self._factor for step in self.port.steps}
        floor = epsilon(self.rounding.dtype) * MULTIPLES[self.rounding.dtype]
        found: dict[int, Place] = {}
        spread = abs(self.fine.steps[0].loss - self.original.steps[0].loss)
        for index, step in enumerate(self.original.steps[: len(self.coarse.steps)]):
            moved = abs(self.coarse.steps[index].loss - step.loss)
            # The largest so far, since two curves that part also cross.
            spread = max(spread, moved) if index else spread
            bound = max(floor * abs(step.loss), MULTIPLE * spread)
            if self.rtol is not None:
                bound = self.rtol * abs(step.loss)
            elif index and (math.isnan(moved) or MULTIPLE * spread > abs(step.loss)):
                break
            spread = max(spread, moved)
            if step.number in theirs:
                gap = abs(theirs[step.number] - step.loss)
                gap = math.inf if math.isnan(gap) else gap
                found[step.number] = Place(LOSS, ("", ""), gap, bound, abs(step.loss))
        return found

    def batches_apart(self) -> list[int] | None:
        """The steps whose batches have other elements. None if the first ones do, since the two
        then store a batch in different forms."""
        shift = self.original.numbers[0] - self.port.numbers[0]
        theirs = (step._replace(number=step.number + shift) for step in self.port.steps)
        same = [
            (ours.number, ours.end[key] == other.end.get(key))
            for other, ours in pooled(theirs, self.original.steps)
            for key in ours.end
            if key.role is Role.ELEMENTS
        ]
        return [number for number, agree in same if not agree] if same and same[0][1] else None

    def rates_apart(self) -> Iterator[tuple[int, Sequence[float], Sequence[float]]]:
        """Yield differing rates, until the coarse run's differ too: they then follow the loss."""
        ours, theirs, coarse = self.original.rates, self.port.rates, self.coarse.rates
        largest = max((rate for rates in ours.values() for rate in rates), default=0.0)
        for index in sorted(ours.keys() & theirs.keys()):
            if ours[index] != coarse.get(index):
                return
            sides = (ours[index], theirs[index]), (theirs[index], ours[index])
            gaps = (min(abs(x - y) for y in b) for a, b in sides if b for x in a)
            if max(gaps, default=0) > SETTING_ROUNDING * largest:
                yield self.original.numbers[0] + index, ours[index], theirs[index]
