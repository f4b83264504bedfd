"""Tells which generators the training draws from."""

import random
from typing import Any

import numpy as np

from sameloss.common.state.keys import Key, Role
from sameloss.suite.check.probe.log import State

SEEDED = 624  # the position of a Mersenne Twister that nothing has drawn from
UNSEEDED = (623, 1 << 31)  # the position and the first word of NumPy's, if it has no seed either
_after_imports: list[object] = []  # Python's generator, if only a framework's import drew from it


def skip_import(before: tuple[Any, ...]) -> None:
    """Leave out the draws of the import that has just ended, given Python's state before it.

    Paddle's import draws once. If that counted, each trainer that does not seed Python's generator
    would need one more start, only to show that it has no seed."""
    if not _python_is_drawn(before):
        _after_imports.append(random.getstate())


class Draws:
    """Follows the generators' fingerprints. Two kinds of draw are no part of the training: those
    that initialise the model, and the seed that each data loader takes, used or not."""

    def __init__(self) -> None:
        self._last: State = {}
        # No framework initialises a model from these two, so all their draws count.
        is_drawn = {"Python": _python_is_drawn(random.getstate()), "NumPy": _numpy_is_drawn()}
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


def _python_is_drawn(state: tuple[Any, ...]) -> bool:
    return state[1][-1] != SEEDED and state not in _after_imports


def _numpy_is_drawn() -> bool:
    state = np.random.get_state(legacy=False)["state"]
    return (state.get("pos"), state.get("key", [0])[0]) != UNSEEDED and state.get("pos") != SEEDED
