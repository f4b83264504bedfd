"""The rules by which one model's names become another's, or stored ones. See docs/porting.md."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sameloss.common.errors import UsageError, require

PLACEHOLDER = re.compile(r"\{(\w+)([+-]\d+)?\}")
TRANSPOSE, GROUPS, JOINT = ".T", "groups", " + "
MAX_BYTES = 1 << 20

Given = Mapping[Any, Any] | str | os.PathLike[str] | None  # the rules, or the file that has them


@dataclass(frozen=True)
class Match:
    """Says that the model's tensors `own`, joined by rows, are the stored tensors `stored`."""

    own: tuple[str, ...]
    stored: tuple[str, ...]
    shares: tuple[int, ...] = (1,)  # of the rows, for each of `stored`
    transposed: bool = False  # the model's tensors are transposed first
    groups: int = 1  # each tensor is cut into so many runs of rows, and the runs take turns


class Rules:
    """A user's `mapping`. The first rule that matches a name decides it."""

    def __init__(self, mapping: Given) -> None:
        if isinstance(mapping, str | os.PathLike):
            mapping = read(Path(mapping))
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


def read(path: Path) -> dict[Any, Any]:
    """Read and check a mapping in JSON or, under any other name, in TOML. Nothing in it is run."""
    try:
        require(path.is_file() or not path.exists(), "it is not a file")
        require(path.stat().st_size <= MAX_BYTES, f"it has more than {MAX_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
        table = _from_json(text) if path.suffix.lower() == ".json" else _from_toml(text)
        require(isinstance(table, dict) and table, "it has no table of rules")
        # Tools reorder a table's keys, so the pattern with the most plain text comes first.
        ordered = sorted(table, key=lambda own: (-len(PLACEHOLDER.sub("", own)), own))
        rules = {
            tuple(map(str.strip, own.split(JOINT))) if own else None: _target(own, table[own])
            for own in ordered
        }
        Rules(rules)
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        reason = "it is not in UTF-8" if isinstance(error, UnicodeError) else reason
        raise UsageError(f"cannot use the mapping {path}: {reason}") from None
    return rules


def _target(own: str, given: Any) -> Any:
    """Turn the right side of a file's rule into that of a dict's."""
    if not isinstance(given, dict):
        return None if given == [] else given
    require(
        "parts" in given and given.keys() <= {"parts", "shares", GROUPS},
        f"the table for {own} takes parts, shares and groups. In TOML, a name needs quotes",
    )
    parts = _patterns(given["parts"])
    shares = given.get("shares", [1] * len(parts))
    require(
        isinstance(shares, list) and len(shares) == len(set(parts)) == len(parts),
        f"the table for {own} needs different parts, and a list with a share for each",
    )
    return dict(zip(parts, shares, strict=True)) | {GROUPS: given.get(GROUPS, 1)}


def _from_json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            require(count == 1, f"{key} is there {count} times")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=table)


def _from_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib  # a trainer needs it only for such a file

    return tomllib.loads(text)


class _Rule:
    def __init__(self, own: object, stored: object) -> None:
        self.own, self.groups = _patterns(own), 1
        if isinstance(stored, Mapping):
            self.groups = stored.get(GROUPS, 1)
            stored = {name: share for name, share in stored.items() if name != GROUPS}
        names = () if stored is None else _patterns(stored)
        self.shares = tuple(stored.values()) if isinstance(stored, Mapping) else (1,) * len(names)
        self.stored = tuple(name.removesuffix(TRANSPOSE) for name in names)
        marks = {name.endswith(TRANSPOSE) for name in names}
        self.transposed = True in marks
        where = f"in the mapping's rule for {self.own[0]}"
        require(len(marks) <= 1, f"{where}, all names or none must end in {TRANSPOSE}")
        require(
            all(type(share) is int and share > 0 for share in (*self.shares, self.groups)),
            f"{where}, the shares of the rows and the groups must be whole numbers from 1 up",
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
                return Match(own, stored, self.shares, self.transposed, self.groups)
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
