"""Reads a mapping from a dict, or from a file in TOML or JSON. Nothing in it is run."""

import json
import os
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sameloss.common.checkpoint.mapping import patterns
from sameloss.common.checkpoint.mapping.rules import GROUPS, Rules
from sameloss.common.checkpoint.mapping.storage import TABLE, Storage
from sameloss.common.errors import UsageError, require

JOINT = " + "
MAX_BYTES = 1 << 20

Given = Mapping[Any, Any] | str | os.PathLike[str] | None  # the rules, or the file that has them


def load_mapping(given: Given) -> Rules:
    if isinstance(given, str | os.PathLike):
        return _read(Path(given))
    require(isinstance(given, Mapping | None), f"mapping must be a dict, not {given!r}")
    return Rules(given or {})


def _read(path: Path) -> Rules:
    try:
        require(path.is_file() or not path.exists(), "it is not a file")
        require(path.stat().st_size <= MAX_BYTES, f"it has more than {MAX_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
        table = _from_json(text) if path.suffix.lower() == ".json" else _from_toml(text)
        require(isinstance(table, dict) and table, "it has no table of rules")
        storage = Storage.of(table.pop(TABLE, {}))
        rules = {
            tuple(map(str.strip, own.split(JOINT))) if own else None: _target(own, table[own])
            for own in patterns.most_specific_first(list(table))
        }
        return Rules(rules, storage)
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        reason = "it is not in UTF-8" if isinstance(error, UnicodeError) else reason
        raise UsageError(f"cannot use the mapping {path}: {reason}") from None


def _target(own: str, given: Any) -> Any:
    """Turn the right side of a file's rule into that of a dict's."""
    if not isinstance(given, dict):
        return None if given == [] else given
    require(
        "parts" in given and given.keys() <= {"parts", "shares", GROUPS},
        f"the table for {own} takes parts, shares and groups. In TOML, a name needs quotes",
    )
    parts = patterns.listed(given["parts"])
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
