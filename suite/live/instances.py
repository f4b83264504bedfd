"""Finds a library's objects that govern a user's model, which has no reference back to them."""

import gc
import sys
from collections.abc import Iterator
from typing import Any


def instances(*kinds: type) -> list[Any]:
    """List this process's objects of those classes."""
    every = gc.get_objects()
    if gc.get_freeze_count():
        every += list(_frozen(every))
    found = [each for each in every if issubclass(type(each), kinds)]
    every.clear()  # it may list this frame, and would then keep all objects until a collection
    return found


def _frozen(listed: list[Any]) -> Iterator[Any]:
    """`gc.freeze` hides objects from the collector's list, but references still lead to them."""
    seen, reached = set(map(id, listed)), [sys, *_variables(), *gc.get_referents(*listed)]
    while reached:
        new = {id(each): each for each in filter(gc.is_tracked, reached) if id(each) not in seen}
        seen.update(new)
        yield from new.values()
        reached = gc.get_referents(*new.values())


def _variables() -> Iterator[Any]:
    """Those of the running functions, which no object refers to."""
    frame: Any
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_globals is not globals():
                yield from (frame.f_globals, *frame.f_locals.values())
            frame = frame.f_back
