"""Names with placeholders, such as `layers.{n}.{p}`."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from sameloss.common.errors import require

EXPERT = "*"  # this placeholder stands for each of the numbers 0, 1, 2 and so on
PLACEHOLDER = re.compile(r"\{(\w+|\*)([+-]\d+)?\}")


def listed(value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Mapping | list | tuple) else (value,)
    require(
        names and all(isinstance(name, str) and name for name in names),
        f"a mapping has names, or tuples of names, not {value!r}",
    )
    return tuple(map(str, names))


def placeholders(pattern: str) -> set[str]:
    return {found[1] for found in PLACEHOLDER.finditer(pattern)}


def most_specific_first(patterns: Sequence[str]) -> list[str]:
    """Tools reorder a table's keys, so in a file the pattern with the most plain text wins."""
    return sorted(patterns, key=lambda each: (-len(PLACEHOLDER.sub("", each)), each))


def fit(pattern: str, name: str) -> dict[str, str] | None:
    """The text that each placeholder stands for, if the whole name fits the pattern."""
    keys, expression = compiled(pattern)
    found = expression.fullmatch(name)
    return dict(zip(keys, found.groups(), strict=True)) if found else None


@lru_cache(1 << 14)
def compiled(pattern: str) -> tuple[Sequence[str], re.Pattern[str]]:
    parts: Sequence[str] = PLACEHOLDER.split(pattern)
    texts, keys = parts[::3], parts[1::3]
    require(
        not any(parts[2::3]) and len(set(keys)) == len(keys),
        f"in the mapping, {pattern} must have each placeholder once, with nothing added to it",
    )
    groups = [r"(\d{1,6})" if key == EXPERT else "(.+?)" for key in keys]
    pieces = (re.escape(text) + group for text, group in zip(texts, [*groups, ""], strict=True))
    return keys, re.compile("".join(pieces))


def fill(pattern: str, values: Mapping[str, str]) -> str:
    def text(found: re.Match[str]) -> str:
        value = values[found[1]]
        if not found[2]:
            return value
        require(value.isdecimal(), f"in the mapping, {found[0]} needs a number, not {value!r}")
        return str(int(value) + int(found[2]))

    return PLACEHOLDER.sub(text, pattern)
