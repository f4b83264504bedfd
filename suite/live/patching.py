"""The kinds of patch that both frameworks' hooks need."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sameloss.suite.live.protocol import Listener


def surround(
    owner: type,
    name: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    """Make a method report each of its calls."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        before()
        result = original(*args, **kwargs)
        after()
        return result

    setattr(owner, name, method)


class Outermost:
    """Replaces a class's `__call__`, and steps aside while the framework works.

    So inner layers run at full speed, and a compiler traces the same code as without `check`.
    """

    def __init__(self, owner: Any, replacement: Callable[..., Any]) -> None:
        self.original: Any = vars(owner)["__call__"]
        self._owner: Any = owner
        self._replacement = replacement
        self._owner.__call__ = replacement

    @contextmanager
    def aside(self) -> Iterator[bool]:
        """Yield whether the patch was in place. Another library may have its own over it."""
        if is_ours := vars(self._owner)["__call__"] is self._replacement:
            self._owner.__call__ = self.original
        try:
            yield is_ours
        finally:
            if is_ours:
                self._owner.__call__ = self._replacement


def report_backward(
    owner: Any, listener: Callable[[], Listener], patch: Outermost, is_loss: Callable[..., bool]
) -> None:
    """Make `owner.backward` report each pass. `is_loss` gets its first tensor and that one's
    gradient."""

    def loss_of(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("tensors", "grad_tensors"), args, strict=False)) | kwargs
        first, gradient = (
            next(iter(each), None) if isinstance(each, list | tuple) else each
            for each in (given.get("tensors"), given.get("grad_tensors", given.get("grad_tensor")))
        )
        return first if is_loss(first, gradient) else None

    report_passes(owner, "backward", listener, patch, loss_of)


def report_passes(
    owner: Any,
    name: str,
    listener: Callable[[], Listener],
    patch: Outermost,
    loss_of: Callable[..., Any],
) -> None:
    """Make a function report each call as a backward pass. `loss_of` gets the same arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        with patch.aside() as is_outermost:  # recomputation calls layers, and backward too
            if is_outermost:
                listener().backward(loss_of(*args, **kwargs))
            result = original(*args, **kwargs)
            if is_outermost:
                listener().backward_ends()
            return result

    setattr(owner, name, backward)


def unless_capturing(
    listener: Callable[[], Listener], is_capturing: Callable[[], bool]
) -> Callable[[], Listener]:
    """Return a source of listeners that read nothing during the capture of a CUDA graph.

    A capture only records kernels, so there is nothing to read yet. And a copy to the host, or a
    read of the device's generator, would end it with an error.
    """
    return lambda: _DuringCapture(listener()) if is_capturing() else listener()


class _DuringCapture:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def backward(self, loss: Any) -> None:
        self._listener.warm_up_ends()

    def _drop(self, *args: Any, **kwargs: Any) -> None:
        pass

    loader_starts = forward = backward_ends = update_starts = update_ends = warm_up_ends = _drop
    optimizer_is_built = loader_seed_starts = loader_seed_ends = update_continues = _drop
    replay_starts = _drop
