"""Keeps `check`'s hooks out of the capture of a CUDA graph.

A capture only records kernels, so there is nothing to read yet. And a copy to the host, or a read
of the device's generator, would end it with an error.
"""

from collections.abc import Callable
from typing import Any

from sameloss.suite.backend.parts import Listener


def unless_capturing(
    listener: Callable[[], Listener], is_capturing: Callable[[], bool]
) -> Callable[[], Listener]:
    """Return a source of listeners that read nothing during a capture."""
    return lambda: _DuringCapture(listener()) if is_capturing() else listener()


class _DuringCapture:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def backward(self, loss: Any) -> None:
        self._listener.warm_up_ends()

    def _drop(self, *args: Any, **kwargs: Any) -> None:
        pass

    loader_starts = forward = backward_ends = update_starts = update_ends = warm_up_ends = _drop
    optimizer_is_built = loader_seed_starts = loader_seed_ends = _drop
