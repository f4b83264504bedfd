"""Where each case stands on the page: in the grid of scenarios, or in a reshard matrix."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.results import Result

BOTH, OWN = "both", "result"
_OURS = re.compile(rf"(?:({'|'.join(FRAMEWORKS)})_cases|suite)\.test_\w+\.Test(\w+)\.test_(\w+)")
_LAYOUT = r"[0-9]{1,4}_[0-9]{1,4}_[0-9]{1,4}"
_PAIR = re.compile(rf"({_LAYOUT})_to_({_LAYOUT})")
_RESHARDS = ("Reshard", "OddLayouts")


@dataclass
class Table:
    """A cell holds the positions of its cases among the results."""

    title: str
    cells: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)


def arrange(results: Iterable[Result]) -> tuple[list[Table], list[Table]]:
    """The grid, with a table for each class of cases, and a matrix for each framework."""
    grid: dict[str, Table] = {}
    matrices: dict[str, Table] = {}
    for number, result in enumerate(results):
        title, row, column = _place(result.id)
        tables = grid
        if title in _RESHARDS and column in FRAMEWORKS and (pair := _PAIR.fullmatch(row)):
            tables, title, row, column = matrices, column, pair[1], pair[2]
        tables.setdefault(title, Table(title)).cells.setdefault((row, column), []).append(number)
    for table in grid.values():
        table.rows = list(dict.fromkeys(row for row, _ in table.cells))
        used = {column for _, column in table.cells}
        table.columns = [column for column in (*FRAMEWORKS, BOTH, OWN) if column in used]
    for table in matrices.values():
        table.rows = sorted({row for row, _ in table.cells}, key=_size)
        table.columns = sorted({column for _, column in table.cells}, key=_size)
    by_title = sorted(grid.values(), key=lambda table: table.title.lower())
    return by_title, [matrices[name] for name in FRAMEWORKS if name in matrices]


def _place(case: str) -> tuple[str, str, str]:
    if ours := _OURS.fullmatch(case):
        return ours[2], ours[3], ours[1] or BOTH
    if theirs := re.fullmatch(r"([\w.]+)\.(?:test_)?(\w+)", case):
        return theirs[1], theirs[2], OWN
    return "Other", case, OWN


def _size(layout: str) -> tuple[int, ...]:
    tp, pp, dp = map(int, layout.split("_"))
    return tp * pp * dp, -tp, -pp
