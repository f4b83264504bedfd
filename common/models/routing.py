"""Which experts each token goes to, in one forward pass of the referee.

Where two experts' scores are within rounding of each other, either choice is right, and the two
lead to different training. So the referee takes the choices that a run recorded, and then checks
that each was right within rounding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sameloss.common.arrays import Array, Tensors

TOP = 2  # the experts that each token goes to


class Routing:
    """The routes of one batch. A block's routes are [sample, position, TOP], in rising order."""

    def __init__(self, given: Mapping[str, Array] | None = None) -> None:
        self.routes: Tensors = dict(given or {})
        self.scores: Tensors = {}  # with the balancing bias, as [sample, position, expert]
        self.auxiliary_loss: Any = 0.0

    def choose(self, block: str, scores: Array) -> Array:
        self.scores[block] = scores
        if block not in self.routes:
            self.routes[block] = best_routes(scores)
        return self.routes[block]

    def shortfall(self, block: str) -> Array:
        """For each token, how far the best expert that was left out is above the worst chosen."""
        scores = self.scores[block]
        chosen = as_mask(self.routes[block], scores.shape[-1]) > 0
        gap = np.where(chosen, -np.inf, scores).max(-1) - np.where(chosen, scores, np.inf).min(-1)
        return np.where(chosen.sum(-1) == TOP, np.maximum(gap, 0), np.inf)


def best_routes(scores: Array) -> Array:
    return np.sort(np.argsort(-scores, -1, kind="stable")[..., :TOP], -1)


def as_mask(routes: Array, experts: int) -> Array:
    """1 where a token goes to an expert, as [sample, position, expert]."""
    return np.asarray((routes[..., None] == np.arange(experts)).sum(-2))
