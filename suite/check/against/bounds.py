"""How far rounding may take a right port from the original, as measured on the original.

Two more runs of it start from perturbed weights. The fine one moves each by one unit in its last
place, which is the rounding that a port has. That bounds the first forward pass. It does not bound
a gradient: an input of a ReLU that rounds to the other side of zero changes gradients by far more,
and may do so in the port alone. The coarse one moves the weights by COARSE_SHARE, and so crosses
such kinks about a thousand times as often as a port does. It bounds gradients and later steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sameloss.common.state.distances import MULTIPLE
from sameloss.common.state.dtypes import EPSILONS
from sameloss.suite.check.recording import Recording
from sameloss.suite.check.repeatability import coarsest_type

EPSILON = EPSILONS["float32"]
COARSE_SHARE = 1024 * EPSILON
# The multiple for a run that was moved by far more than float32 rounds, whose gaps vary little.
COARSE_MULTIPLE = 4
STORED_ULPS = 4  # a weight is rounded once for its decay and once for its update, on each side


@dataclass(frozen=True)
class Rounding:
    dtype: str  # the coarsest that either command computes in

    @property
    def fine_share(self) -> float:
        return epsilon(self.dtype)

    @property
    def coarse_share(self) -> float:
        return max(COARSE_SHARE, self.fine_share)

    @property
    def multiple(self) -> int:
        return COARSE_MULTIPLE if self.fine_share > COARSE_SHARE else MULTIPLE

    def smooth(self, size: float, fine: float | None, coarse: float) -> float:
        """The bound on a value of a forward pass, given the gaps of the two runs. The fine run
        makes only the first step."""
        floor = self.multiple * self.fine_share * size
        if fine is None:
            return max(floor, COARSE_MULTIPLE * coarse)
        return max(floor, self.multiple * max(fine, coarse * self.fine_share / self.coarse_share))

    def gradient(self, size: float, gaps: Sequence[float], noise: float) -> float:
        """Bound a gradient. `noise` is the size of the largest, for as many elements: one that is
        zero on paper, as for a bias before a norm, is what rounding leaves of larger ones."""
        floor = max(
            COARSE_MULTIPLE * self.coarse_share * size,
            self.multiple * self.fine_share * noise / MULTIPLE,
        )
        return max(floor, COARSE_MULTIPLE * max(gaps))

    @property
    def origin(self) -> str:
        return (
            "The bounds come from running the original again with slightly changed weights, by the "
            f"rounding of {self.dtype}."
        )


def coarsest_rounding(*runs: Recording) -> Rounding:
    """The modules' outputs also show an autocast that starts inside the model."""
    types = {dtype for run in runs for trace in run.traces[:1] for dtype in trace.types}
    return Rounding(next(each for each in EPSILONS if each in {*types, coarsest_type(runs)}))


def epsilon(*dtypes: str) -> float:
    """The coarsest epsilon, at least float32's as in Paddle's settings. Integers have none."""
    return max((max(EPSILON, EPSILONS[each]) for each in dtypes if each in EPSILONS), default=0)


def update_bound(update: float, weight: float, dtypes: Sequence[str], beta2: float) -> float:
    """Bound an update from the same gradient, where only the rule's own rounding is left. Most of
    that is from Adam's 1 - beta2, which cancels; clipping's sum of squares stays below it."""
    cancelled = EPSILON / max(EPSILON, min(1 - beta2, 0.001))
    return STORED_ULPS * (epsilon(*dtypes) * weight + max(cancelled, epsilon(*dtypes)) * update)
