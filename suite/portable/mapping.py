"""The rules by which a model's names become those of a portable model. See docs/porting.md."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sameloss.common.errors import require

PLACEHOLDER = re.compile(r"\{(\w+)([+-]\d+)?\}")
TRANSPOSE = ".T"


@dataclass(frozen=True)
class Match:
    """Says that the model's tensors `own`, joined by rows, are the stored tensors `stored`."""

    own: tuple[str, ...]
    stored: tuple[str, ...]
    shares: tuple[int, ...] = (1,)  # of the rows, for each of `stored`
    transposed: bool = False  # the model's tensors are transposed first


class Rules:
    """A user's `mapping`. The first rule that matches a name decides it."""

    def __init__(self, mapping: Mapping[Any, Any] | None) -> None:
        require(isinstance(mapping, Mapping | None), f"mapping must be a dict, not {mapping!r}")
        rules = dict(mapping or {})
        self._unwanted = _patterns(rules.pop(None)) if None in rules else ()
        self._rules = [_Rule(own, stored) for own, stored in rules.items()]

    def leaves_out(self, stored_name: str) -> bool:
        return any(_fit(pattern, stored_name) is not None for pattern in self._unwanted)

    def apply(self, names: Collection[str]) -> tuple[list[Match], list[str]]:
        """Return the matches of the model's names, and the problems. No rule means no change."""
        matches, problems, unused = [], [], list(self._rules)
        for name in names:
            fits = ((rule, rule.match(name)) for rule in self._rules)
            rule, match = next(((r, m) for r, m in fits if m), (None, Match((name,), (name,))))
            matches.append(match)
            unused = [each for each in unused if each is not rule]
        decided = dict(zip(names, matches, strict=True))
        for match in dict.fromkeys(matches):
            problems += [
                f"{name} is to be joined into {match.stored[0]}, but the model lacks it "
                "or an earlier rule takes it"
                for name in match.own
                if match.stored and decided.get(name) != match
            ]
        problems += [f"the rule for {rule.own[0]} applies to no tensor" for rule in unused]
        whole = (m for m in dict.fromkeys(matches) if all(decided.get(n) == m for n in m.own))
        return [match for match in whole if match.stored], problems


class _Rule:
    def __init__(self, own: object, stored: object) -> None:
        self.own = _patterns(own)
        names = () if stored is None else _patterns(stored)
        self.shares = tuple(stored.values()) if isinstance(stored, Mapping) else (1,) * len(names)
        self.stored = tuple(name.removesuffix(TRANSPOSE) for name in names)
        marks = {name.endswith(TRANSPOSE) for name in names}
        self.transposed = True in marks
        where = f"in the mapping's rule for {self.own[0]}"
        require(len(marks) <= 1, f"{where}, all names or none must end in {TRANSPOSE}")
        require(
            all(type(share) is int and share > 0 for share in self.shares),
            f"{where}, the shares of the rows must be whole numbers from 1 up",
        )
        known = {found[1] for found in PLACEHOLDER.finditer(self.own[0])}
        for pattern in (*self.own, *self.stored):
            used = {found[1] for found in PLACEHOLDER.finditer(pattern)}
            require(
                used == known if pattern in self.own else used <= known,
                f"{where}, {pattern} has other placeholders",
            )

    def match(self, name: str) -> Match | None:
        for pattern in self.own:
            if (values := _fit(pattern, name)) is not None:
                own, stored = (
                    tuple(_fill(each, values) for each in side) for side in (self.own, self.stored)
                )
                return Match(own, stored, self.shares, self.transposed)
        return None


def _patterns(value: object) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Mapping | list | tuple) else (value,)
    require(
        names and all(isinstance(name, str) and name for name in names),
        f"a mapping has names, or tuples of names, not {value!r}",
    )
    return tuple(map(str, names))


def _fit(pattern: str, name: str) -> dict[str, str] | None:
    """The text that each placeholder stands for, if the whole name fits the pattern."""
    parts: Sequence[str] = PLACEHOLDER.split(pattern)
    texts, keys = parts[::3], parts[1::3]
    require(
        not any(parts[2::3]) and len(set(keys)) == len(keys),
        f"in the mapping, {pattern} must have each placeholder once, with nothing added to it",
    )
    found = re.fullmatch("(.+?)".join(map(re.escape, texts)), name)
    return dict(zip(keys, found.groups(), strict=True)) if found else None


def _fill(pattern: str, values: Mapping[str, str]) -> str:
    def text(found: re.Match[str]) -> str:
        value = values[found[1]]
        if not found[2]:
            return value
        require(value.isdecimal(), f"in the mapping, {found[0]} needs a number, not {value!r}")
        return str(int(value) + int(found[2]))

    return PLACEHOLDER.sub(text, pattern)
