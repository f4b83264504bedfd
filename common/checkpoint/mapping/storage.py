"""What a mapping says about a checkpoint's files, where they do not say it themselves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from sameloss.common.checkpoint.mapping import patterns
from sameloss.common.errors import require

TABLE = "files"
WHOLE = "whole"  # every rank has all of the tensor
OWN = "own"  # each rank has one of its own, which is no part of the model

MAX_BLOCKS = 1024

T = TypeVar("T")


class Split(NamedTuple):
    """A fused tensor is several blocks along the axis, and each rank has a piece of each."""

    axis: int
    blocks: tuple[int, ...] = (1,)  # their shares of the axis


@dataclass(frozen=True)
class Storage:
    """The tables' keys are patterns of the model's own names, the most specific first."""

    split: Mapping[str, Split | str] = field(default_factory=dict)  # the text is WHOLE or OWN
    transposed: Mapping[str, bool] = field(default_factory=dict)  # whether it is [in, out]
    owners: tuple[str, ...] = ()  # the optimizer's parameters, in its order
    model: str | None = None  # the key under which the trainer saved it
    optimizer: str | None = None  # the same, or "" to leave its state out
    tp: int | None = None  # the TP degree, for files that only number their ranks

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
        split = {pattern: _split(pattern, given) for pattern, given in split.items()}
        require(_is_at_least(table.get("tp", 1), 1), f"{TABLE}.tp must be a number of ranks")
        for pattern, flag in transposed.items():
            require(
                isinstance(flag, bool),
                f"in {TABLE}.transposed, {pattern} needs true or false, and a name needs quotes",
            )
        owners = patterns.listed(table["owners"]) if "owners" in table else ()
        for pattern in (*split, *transposed):
            patterns.compiled(pattern)
        return cls(split, transposed, owners, *map(table.get, ("model", "optimizer", "tp")))

    def require_used(self, names: Collection[str]) -> None:
        """A mistyped pattern would leave its matrices to a wider one."""
        for pattern in self.transposed:
            is_used = pattern in names or any(patterns.fit(pattern, n) is not None for n in names)
            require(is_used, f"in {TABLE}.transposed, {pattern} applies to no tensor")

    def split_of(self, name: str) -> Split | str | None:
        return _first(self.split, name)

    def is_transposed(self, name: str) -> bool | None:
        return _first(self.transposed, name)


def _split(pattern: str, given: Any) -> Split | str:
    if given in (WHOLE, OWN):
        return str(given)
    table = given if isinstance(given, dict) else {"axis": given}
    require(
        _is_at_least(table.get("axis"), 0) and table.keys() <= set(Split._fields),
        f'in {TABLE}.split, {pattern} needs an axis or "{WHOLE}", and a name needs quotes',
    )
    blocks = table.get("blocks", 1)
    shares = [1] * blocks if _is_at_least(blocks, 1) and blocks <= MAX_BLOCKS else blocks
    require(
        isinstance(shares, list) and shares and all(_is_at_least(each, 1) for each in shares),
        f"in {TABLE}.split, the blocks of {pattern} must be a count, or a list of their shares",
    )
    return Split(table["axis"], tuple(shares))


def _is_at_least(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def _by_pattern(table: dict[str, Any], key: str) -> dict[str, Any]:
    given = table.get(key, {})
    require(isinstance(given, dict), f"{TABLE}.{key} must be a table")
    return {each: given[each] for each in patterns.most_specific_first(list(given))}


def _first(table: Mapping[str, T], name: str) -> T | None:
    return next((v for each, v in table.items() if patterns.fit(each, name) is not None), None)
