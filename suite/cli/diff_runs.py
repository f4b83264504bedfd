"""What `sameloss diff` does with two runs."""

from pathlib import Path

from sameloss.common.errors import require
from sameloss.suite.report import sentences
from sameloss.suite.report.diff import REGRESSIONS, Diff, Kind, compare
from sameloss.suite.report.reading import read_run
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.report.text import counted, one_line


def main(old_path: Path, new_path: Path) -> int:
    old, new = read_run(old_path), read_run(new_path)
    diff = compare(old, new)
    require(diff.shared or diff.regressed, "no case ran in both runs: there is nothing to compare")
    terminal = Terminal()
    for key in old.environment | new.environment:
        before, after = (run.environment.get(key, "absent") for run in (old, new))
        if before != after:
            terminal.say(one_line(f"{key}: {before} -> {after}"))
    for kind in Kind:
        if changes := [change for change in diff.changes if change.kind is kind]:
            style = "bold red" if kind in REGRESSIONS else "bold"
            terminal.say(f"\n{kind.value.capitalize()} ({len(changes)})", style)
            for change in changes:
                terminal.say(f"  {one_line(change.id)}")
                terminal.say(f"    {one_line(change.detail)}", "dim")
    if diff.changes:
        terminal.say("")
    for doubt in diff.doubts:
        terminal.say(one_line(doubt), "yellow")
    for line in sentences.absences(new):
        terminal.say(f"The new run is incomplete. {line}.", "red")
    terminal.say(_verdict(diff), "bold red" if diff.regressed else "bold green")
    return int(diff.regressed)


def _verdict(diff: Diff) -> str:
    verdict = "No regression" if diff.changes or diff.doubts else "Unchanged"
    tally = [f"{counted(diff.shared, 'case')} ran in both"]
    if diff.changes:
        tally.append(counted(len(diff.changes), "change"))
    if diff.still_failing:
        tally.append(f"{diff.still_failing} still failing")
    return f"{'Regression' if diff.regressed else verdict}: {', '.join(tally)}"
