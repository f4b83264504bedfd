"""The kinds of patch that both frameworks' hooks need."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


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
