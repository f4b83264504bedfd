"""`sameloss report` merges runs and writes their reports."""

import argparse
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import require
from sameloss.suite.launch import signals
from sameloss.suite.report import outputs
from sameloss.suite.report.merge import merge
from sameloss.suite.report.ownership import PAGE
from sameloss.suite.report.reading import read_run, results_file
from sameloss.suite.report.streams import complain
from sameloss.suite.report.terminal import Terminal
from sameloss.suite.results import NAME, Run


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("parts", nargs="+", type=Path, metavar="DIR", help="a run's folder, or its results.json")
    add("--out", required=True, type=Path, metavar="DIR", help="where the merged results go")


def main(arguments: argparse.Namespace) -> int:
    files = [results_file(path) for path in arguments.parts]
    in_place = (arguments.out / NAME).resolve() in map(Path.resolve, files)
    # With `parts/*`, an earlier merge would stand in for a shard that is now missing.
    require(
        len(files) == 1 or not in_place,
        f"{arguments.out} is one of the runs to merge: choose another --out",
    )
    absent = [file for file in files if not file.exists()]
    run = merge([_part(file) for file in files if file not in absent])
    # A shard that died before it wrote anything is reported. Any other absence is a mistake.
    if absent and not run.missing_shards:
        read_run(absent[0])
    with signals.held(), outputs.claimed(arguments.out, run) as out:
        if not in_place:
            outputs.withdraw(out)
        unwritten = outputs.finish(run, out)
    terminal = Terminal()
    for file in absent:
        terminal.say(f"There is no {file}", "red")
    terminal.sum_up(run)
    if unwritten:
        complain(unwritten)
    else:
        terminal.say(f"Report: {out / PAGE}")
    terminal.close_with(run)
    return run.exit_status or (2 if unwritten else 0)


def _part(file: Path) -> Run:
    """Read one run. It may come from another machine, so look for its folders beside its file."""
    run = read_run(file)
    kept = {path.name: path for path in file.parent.iterdir()}
    for number, result in enumerate(run.results):
        if folder := kept.get(Path(result.folder).name):
            run.results[number] = replace(result, folder=f"{folder}/")
    return run
