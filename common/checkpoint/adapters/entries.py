"""Picks entries out of a file's contents, by the start of their dotted names."""

from collections import defaultdict
from typing import TypeVar

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.checkpoint.formats.views import MAX_AXES

T = TypeVar("T")


def has(part: Contents, prefix: str) -> bool:
    return any(name.startswith(prefix) for each in (part.tensors, part.values) for name in each)


def below(part: Contents, prefix: str) -> Contents:
    """The entries whose names have the prefix, without it."""

    def of(entries: dict[str, T]) -> dict[str, T]:
        return {n.removeprefix(prefix): each for n, each in entries.items() if n.startswith(prefix)}

    return Contents(of(part.tensors), of(part.values))


def by_key(part: Contents) -> dict[str, Contents]:
    """Sort the entries by the first key of their names, which they lose."""
    found: dict[str, Contents] = defaultdict(Contents)
    for name, tensor in part.tensors.items():
        key, _, rest = name.partition(".")
        found[key].tensors[rest] = tensor
    for name, value in part.values.items():
        key, _, rest = name.partition(".")
        found[key].values[rest] = value
    return dict(found)


def drop(part: Contents, *prefixes: str) -> None:
    part.tensors = {n: each for n, each in part.tensors.items() if not n.startswith(prefixes)}
    part.values = {n: each for n, each in part.values.items() if not n.startswith(prefixes)}


def sizes(value: object) -> Shape:
    """Require that a value from a file is a list of counts."""
    if isinstance(value, list):
        counts = tuple(each for each in value if type(each) is int and 0 <= each < 1 << 48)
        if len(counts) == len(value):
            return counts
    raise ValueError("a list of sizes holds something else")


def shapes(part: Contents) -> dict[str, Shape]:
    found = {name: sizes(value) for name, value in part.values.items()}
    if any(len(each) > MAX_AXES for each in found.values()):
        raise ValueError("a tensor has an impossible shape")
    return found
