"""`sameloss replay` resumes each checkpoint of an archive with today's build and device."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from sameloss.common.errors import require
from sameloss.common.spec.scenario import Case
from sameloss.suite.archive import files
from sameloss.suite.archive.entry import Entry
from sameloss.suite.cli import options
from sameloss.suite.cli.run import execute
from sameloss.suite.launch.pool import Archived
from sameloss.suite.report.shell import command_line
from sameloss.suite.report.text import one_line

QUICK = ("one_rank", "pipeline")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="what `sameloss record` wrote")
    options.add_selection(parser)
    options.add_execution(parser, "not taken, since an archive has its own")
    options.add_verdict(parser)


def main(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments)
    require(settings.seed is None, "an archive was trained with its own seed: leave out --seed")
    entries = files.read(arguments.folder)
    cases = [_case(entry, arguments.folder) for entry in entries]
    archived = {
        entry.saver: Archived(
            {f"{entry.name}/{n}": c for n, c in entry.files.items()}, entry.history
        )
        for entry in entries
    }
    chosen = options.selected_cases(arguments, settings, cases)
    return execute(chosen, settings, arguments.shard, bisect=arguments.bisect, archived=archived)


def _case(entry: Entry, folder: Path) -> Case:
    """The id says who saved it and in which format, so that an expectation can name those."""
    framework, kind = entry.manifest.framework, entry.manifest.kind
    release = "_".join([framework, *re.findall(r"[0-9]{1,9}", entry.version)[:3]])
    own = entry.name.removeprefix(f"{framework}_")
    name, tier = f"replay.{release}.{kind}_{own}", "quick" if own in QUICK else "full"
    repeat = command_line(["sameloss", "replay", str(folder), "-k", f"*{name}"])
    note = one_line(f"Saved by {framework} {entry.version} on {entry.device}.")
    scenario = replace(entry.scenario, tier=tier)
    return Case(name, scenario, repeat=repeat, family="replay", notes=(note,))
