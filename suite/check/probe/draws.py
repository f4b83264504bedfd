"""Tells which generators the training draws from."""

from sameloss.common.state.keys import Key
from sameloss.suite.check.probe.log import State


class Draws:
    """Follows the generators' fingerprints. Two kinds of draw are no part of the training: those
    that initialise the model, and the seed that each data loader takes, used or not."""

    def __init__(self) -> None:
        self._last: State = {}
        self._drawn: set[Key] = set()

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
