"""Where each case stands on the page: in the grid of scenarios, or in a reshard matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from sameloss.suite.results import BOTH, Result

OWN = "result"  # the column of a result that names no framework
RESHARDS = ("Reshard", "OddLayouts")  # the families that are shown as a matrix of layouts


@dataclass
class Table:
    """One table of the overview. Each cell holds its cases' indices in the list of results."""

    title: str
    cells: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    rows: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)


def arrange(results: Sequence[Result]) -> tuple[list[Table], list[Table]]:
    """The grid, with a table for each family of cases, and a matrix for each framework."""
    grid: dict[str, Table] = {}
    matrices: dict[str, Table] = {}
    for number, result in enumerate(results):
        column = result.framework or OWN
        if result.family in RESHARDS and result.layouts:
            table = matrices.setdefault(column, Table(column))
            cell = result.layouts[0], result.layouts[-1]
        else:
            table = grid.setdefault(result.family, Table(result.family or "Other"))
            cell = result.scenario or result.id, column
        table.cells.setdefault(cell, []).append(number)
    seen = dict.fromkeys(result.framework or OWN for result in results)
    order = sorted(seen, key=lambda column: (column == OWN, column == BOTH))
    for table in grid.values():
        table.rows = list(dict.fromkeys(row for row, _ in table.cells))
        table.columns = sorted({column for _, column in table.cells}, key=order.index)
    for table in matrices.values():
        table.rows = sorted({row for row, _ in table.cells}, key=_size)
        table.columns = sorted({column for _, column in table.cells}, key=_size)
    by_title = sorted(grid.values(), key=lambda table: table.title.lower())
    return by_title, [matrices[name] for name in order if name in matrices]


def _size(layout: str) -> tuple[int, ...]:
    """Sort layouts by their number of ranks, and equal ones by the larger first axis."""
    sizes = [int(size) for size in layout.split("_") if size.isdecimal() and len(size) < 9]
    return math.prod(sizes), *(-size for size in sizes)
