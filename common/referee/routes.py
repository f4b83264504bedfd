"""The routes that a run's tokens took, as the referee follows and checks them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sameloss.common.arrays import Tensors, largest
from sameloss.common.models.routing import Routing, best_routes
from sameloss.common.recording.history import Pass


@dataclass(frozen=True, eq=False)
class Routes:
    """The routes of each forward pass. Equal routes are one key, so their referee is shared."""

    passes: Mapping[Pass, Tensors]

    def of(self, step: int, held_out: bool = False) -> Tensors:
        return self.passes.get(Pass(step, held_out), {})

    def _key(self) -> frozenset[object]:
        return frozenset(
            (which, block, routes.tobytes())
            for which, blocks in self.passes.items()
            for block, routes in blocks.items()
        )

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routes) and self._key() == other._key()


def misrouted(exact: Routing, working: Routing, multiple: float, epsilon: float) -> str | None:
    """Describe the first token that passed over a better expert by more than rounding explains."""
    for block, scores in exact.scores.items():
        rounding = max(largest(scores - working.scores[block]), epsilon * largest(scores))
        shortfall, bound = exact.shortfall(block), multiple * rounding
        if (shortfall > bound).any():
            sample, position = token = np.unravel_index(shortfall.argmax(), shortfall.shape)
            return (
                f"in {block}, token {position} of sample {sample} goes to the experts "
                f"{exact.routes[block][token].tolist()}, expected "
                f"{best_routes(scores[token]).tolist()} (gap {shortfall[token]:.2g} between their "
                f"scores, bound {bound:.2g})"
            )
    return None


def near_ties(exact: Routing) -> int:
    """How many tokens took another route than they take in exact arithmetic."""
    return sum(int((exact.shortfall(block) > 0).sum()) for block in exact.scores)
