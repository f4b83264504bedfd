"""A run as it shows in a terminal, or line by line where there is none."""

from __future__ import annotations

import textwrap
from collections import Counter

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from sameloss.suite.report.results import Result, Run

COLOURS = {"pass": "green", "known": "cyan", "fixed": "magenta", "skip": "yellow"}


class Terminal:
    def __init__(self, total: int) -> None:
        self._console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", total=total)

    def __enter__(self) -> Terminal:
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    def show(self, result: Result) -> None:
        line = Text.assemble(_badge(result), f" {result.id}")
        remark = result.message if result.status == "skip" else f"{result.seconds:.1f} s"
        line.append(f"  ({'; '.join([remark, *([] if result.red else result.notes)])})", "dim")
        self._console.print(line)
        self._progress.advance(self._task)

    def sum_up(self, run: Run) -> None:
        for result in run.results:
            if result.red or result.status == "fixed":
                self._console.print(Text.assemble("\n", _badge(result), f" {result.id}"))
                self.say(textwrap.indent(result.explanation, "  "))
        self.say("")
        ran = [result for result in run.results if result.device and result.status != "skip"]
        for (device, transport), count in Counter((r.device, r.transport) for r in ran).items():
            self.say(f"{count} on {device.upper()}" + (f" over {transport}" if transport else ""))
        weighed = [(r.closest, r.id) for r in ran if r.closest and r.status == "pass"]
        if weighed:
            closest, case = max(weighed, key=lambda pair: pair[0].ratio)
            self.say(
                f"Nearest to a bound: gap {closest.gap:.2g}, bound {closest.bound:.2g} "
                f"({closest.key}, step {closest.step}, {case})"
            )
        if known := run.counts["known"] + run.counts["fixed"]:
            self.say(
                f"Of those passed, {known - run.counts['fixed']} are known failures and {run.counts['fixed']} fixed"
            )
        if run.unfinished:
            self.say(f"Interrupted: {len(run.unfinished)} did not finish", "red")

    def close_with(self, run: Run) -> None:
        self.say(run.summary, "bold green" if run.exit_status == 0 else "bold red")


def _badge(result: Result) -> Text:
    return Text(f"{result.status.upper():<5}", COLOURS.get(result.status, "bold red"))
