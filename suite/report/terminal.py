"""A run as it shows in a terminal, or line by line where there is none."""

from __future__ import annotations

import os
import sys
import textwrap
from collections.abc import Collection

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from sameloss.suite.report import sentences, streams
from sameloss.suite.report.text import one_line, printable
from sameloss.suite.results import Result, Run

COLOURS = {"pass": "green", "known": "cyan", "fixed": "magenta", "skip": "yellow"}


class _Console(Console):
    working = False

    def on_broken_pipe(self) -> None:
        """Treat `sameloss run | head` as an interruption, unless the verdict is already there."""
        streams.discard(sys.stdout)
        if self.working:
            raise KeyboardInterrupt


class Terminal:
    """Prints a run. Inside a `with` block, a real terminal shows progress to `total` results."""

    def __init__(self, total: int = 0) -> None:
        self._console = _Console(
            # By itself, rich would keep bold and dim.
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            soft_wrap=True,
        )
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            # FORCE_COLOR asks for colours in a log, not for a bar that is drawn again and again.
            disable=not (self._console.is_interactive and self._console.file.isatty()),
        )
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> Terminal:
        self._console.working = True
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._console.working = False
        if not self._progress.disable:
            self._progress.stop()

    def say(self, text: str, style: str = "") -> None:
        self._print((text, style))

    def show(self, result: Result) -> None:
        remark = result.message if result.status == "skip" else f"{result.seconds:.1f} s"
        remarks = one_line("; ".join([remark, *([] if result.red else result.notes)]))
        self._print(*_heading(result), (f"  ({remarks})", "dim"))
        self._progress.advance(self._task)

    def set_progress(self, done: float, total: float) -> None:
        self._progress.update(self._task, completed=int(done), total=int(total))

    def sum_up(self, run: Run, duplicates: Collection[str] = ()) -> None:
        for result in run.results:
            if (result.red or result.status == "fixed") and result.id not in duplicates:
                self._print(("\n", ""), *_heading(result))
                self.say(textwrap.indent(printable(result.explanation), "  "))
        self.say("")
        for line in sentences.remarks(run) + sentences.caveats(run):
            self.say(one_line(line))
        for line in sentences.absences(run):
            self.say(line, "red")

    def close_with(self, run: Run) -> None:
        self.say(run.summary, "bold green" if run.exit_status == 0 else "bold red")

    def _print(self, *pieces: tuple[str, str]) -> None:
        line, encoding = Text(), self._console.encoding
        for text, style in pieces:
            line.append(
                printable(text).encode(encoding, "backslashreplace").decode(encoding), style
            )
        self._console.print(line)


def _heading(result: Result) -> list[tuple[str, str]]:
    badge = f"{result.status.upper():<5}", COLOURS.get(result.status, "bold red")
    return [badge, (f" {one_line(result.id)}", "")]
