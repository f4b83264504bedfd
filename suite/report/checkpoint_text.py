"""Lists of a checkpoint's entries, and the progress of reading them, in a terminal."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sameloss.suite.report.text import one_line

MAX_ROWS = 40
MAX_NAME = 70
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+(?!\d)")


def say(line: str = "") -> None:
    """Print a line safely: names from files may hold what a terminal obeys or cannot encode."""
    indent, encoding = line[: len(line) - len(line.lstrip(" "))], sys.stdout.encoding or "utf-8"
    text = line if line.isprintable() else indent + one_line(line)
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def say_rows(rows: Sequence[tuple[str, str]], limit: int = MAX_ROWS, rest: str = "") -> None:
    """Print names and descriptions. In a long list, rows that differ only in numbers fold."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, description in rows:
        pattern = _NUMBER.sub("*", name) if len(rows) > limit else name
        groups.setdefault((pattern, description), []).append(name)
    shown = [
        (names[0], text) if len(names) == 1 else (f"{pattern} (x{len(names)})", text)
        for (pattern, text), names in list(groups.items())[:limit]
    ]
    width = min(MAX_NAME, max((len(name) for name, _ in shown), default=0))
    for name, description in shown:
        say(f"  {(name or '(no name)')[:300]:<{width}}  {description}")
    if left := sum(map(len, list(groups.values())[limit:])):
        say(f"  … and {left:,} more{rest}")


@contextmanager
def progress() -> Iterator[Callable[[int | None], Callable[[int], None]]]:
    """Yields `start(total bytes)`, which gives the `advance(bytes)` of a bar on stderr."""
    if not sys.stderr.isatty():
        yield lambda _total: lambda _count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)

        def start(total: int | None) -> Callable[[int], None]:
            bar.reset(task, total=total)
            return lambda count: bar.advance(task, count)

        yield start
