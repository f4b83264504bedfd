"""`sameloss inspect` says what a checkpoint holds, and whether it is whole."""

import argparse
import json
from pathlib import Path

from sameloss.common.checkpoint.inspection.findings import (
    VERDICTS,
    Findings,
    RunFindings,
    inspect,
    inspect_run,
)
from sameloss.common.checkpoint.inspection.opening import open_checkpoint
from sameloss.common.checkpoint.inspection.run_folders import open_run
from sameloss.common.checkpoint.mapping.files import load_mapping
from sameloss.suite.cli import inspect_text
from sameloss.suite.report import streams
from sameloss.suite.report.checkpoint_text import progress
from sameloss.suite.report.text import one_line

JSON_FORMAT = 1
MAX_COMPLAINTS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, metavar="PATH", help="a file, a checkpoint's folder, or a run's"
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument(
        "--mapping", type=Path, metavar="FILE", help="say how the ranks have split the tensors"
    )
    parser.epilog = (
        "Exit status: 0 whole, 1 a tensor has NaN or the model cannot be used, "
        "2 damaged, unfinished or not read."
    )


def main(arguments: argparse.Namespace) -> int:
    path, storage = arguments.checkpoint, load_mapping(arguments.mapping).storage
    found: Findings | RunFindings
    with progress() as start:
        run = open_run(path)
        found = (
            inspect_run(run, start, storage)
            if run
            else inspect(open_checkpoint(path, storage), start)
        )
    if arguments.json:
        print(json.dumps({"version": JSON_FORMAT, **found.as_json()}, indent=1, allow_nan=False))
    elif isinstance(found, RunFindings):
        inspect_text.say_run(found)
    else:
        inspect_text.say_checkpoint(found)
    errors = found.damage + found.refused
    for line in errors[:MAX_COMPLAINTS]:
        streams.complain(one_line(line))
    if left := len(errors[MAX_COMPLAINTS:]):
        streams.complain(f"and {left:,} more, which --json lists")
    return VERDICTS[found.verdict]
