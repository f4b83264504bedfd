"""Recognises a library's classes without importing it."""

import functools


def is_from(kind: type, package: str, *names: str) -> bool:
    """Whether a class or one of its bases is in that package, under one of the names if any."""
    found = _bases_in(kind, package)
    return not found.isdisjoint(names) if names else bool(found)


@functools.lru_cache(4096)
def _bases_in(kind: type, package: str) -> frozenset[str]:
    bases = kind.__mro__
    return frozenset(b.__name__ for b in bases if f"{b.__module__}.".startswith(f"{package}."))
