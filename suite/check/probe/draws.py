"""Tells which generators the training draws from."""

import random

import numpy as np

from sameloss.common.state.keys import Key, Role
from sameloss.suite.check.probe.log import State

SEEDED = 624  # the position of a Mersenne Twister that nothing has drawn from
UNSEEDED = (623, 1 << 31)  # the position and the first word of NumPy's, if it has no seed either


class Draws:
    """Follows the generators' fingerprints. Two kinds of draw are no part of the training: those
    that initialise the model, and the seed that each data loader takes, used or not."""

    def __init__(self) -> None:
        self._last: State = {}
        # No framework initialises a model from these two, so all their draws count.
        is_drawn = {"Python": random.getstate()[1][-1] != SEEDED, "NumPy": _numpy_is_drawn()}
        self._drawn = {Key(Role.GLOBAL_GENERATOR, name) for name in is_drawn if is_drawn[name]}

    def count(self, generators: State) -> None:
        """Count the draws since the last call."""
        self._drawn |= {key for key, now in generators.items() if self._last.get(key, now) != now}
        self._last.update(generators)

    def skip(self, generators: State) -> None:
        """Leave out the draws since the last call."""
        self._last.update(generators)

    def take(self) -> list[Key]:
        """Return the generators with counted draws, and count anew."""
        drawn, self._drawn = sorted(self._drawn), set()
        return drawn


def _numpy_is_drawn() -> bool:
    state = np.random.get_state(legacy=False)["state"]
    return (state.get("pos"), state.get("key", [0])[0]) != UNSEEDED and state.get("pos") != SEEDED
