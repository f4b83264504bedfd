"""What a mapping says about a checkpoint's files, where they do not say it themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from sameloss.common.checkpoint.mapping import patterns
from sameloss.common.errors import require

TABLE = "files"
WHOLE = "whole"  # every rank has all of the tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Storage:
    """The tables' keys are patterns of the model's own names, the most specific first."""

    split: Mapping[str, int | str] = field(default_factory=dict)  # the axis, or WHOLE
    transposed: Mapping[str, bool] = field(default_factory=dict)  # whether it is [in, out]
    owners: tuple[str, ...] = ()  # the optimizer's parameters, in its order
    model: str | None = None  # the key under which the trainer saved it
    optimizer: str | None = None  # the same, or "" to leave its state out

    @classmethod
    def of(cls, table: Any) -> "Storage":
        keys = [each.name for each in fields(cls)]
        require(
            isinstance(table, dict) and table.keys() <= set(keys),
            f"the table {TABLE} takes only {', '.join(keys)}",
        )
        for key in ("model", "optimizer"):
            require(isinstance(table.get(key, ""), str), f"{TABLE}.{key} must be text")
        split, transposed = (_by_pattern(table, key) for key in ("split", "transposed"))
        for pattern, axis in split.items():
            require(
                axis == WHOLE or (type(axis) is int and axis >= 0),
                f'in {TABLE}.split, {pattern} needs an axis or "{WHOLE}", and a name needs quotes',
            )
        for pattern, flag in transposed.items():
            require(
                isinstance(flag, bool),
                f"in {TABLE}.transposed, {pattern} needs true or false, and a name needs quotes",
            )
        owners = patterns.listed(table["owners"]) if "owners" in table else ()
        for pattern in (*split, *transposed):
            patterns.compiled(pattern)
        return cls(split, transposed, owners, table.get("model"), table.get("optimizer"))

    def split_of(self, name: str) -> int | str | None:
        return _first(self.split, name)

    def is_transposed(self, name: str) -> bool | None:
        return _first(self.transposed, name)


def _by_pattern(table: dict[str, Any], key: str) -> dict[str, Any]:
    given = table.get(key, {})
    require(isinstance(given, dict), f"{TABLE}.{key} must be a table")
    return {each: given[each] for each in patterns.most_specific_first(list(given))}


def _first(table: Mapping[str, T], name: str) -> T | None:
    return next((v for each, v in table.items() if patterns.fit(each, name) is not None), None)
