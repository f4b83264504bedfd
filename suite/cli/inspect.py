"""`sameloss inspect` says what a checkpoint holds, and whether it is whole."""

import argparse
import json
from pathlib import Path

from sameloss.common.checkpoint.inspection.findings import Findings, inspect, inspect_run
from sameloss.common.checkpoint.inspection.opening import is_ours, latest_of, members_of
from sameloss.common.errors import CheckpointError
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
    parser.epilog = "Exit status: 0 whole, 1 a tensor has NaN, 2 damaged or unfinished."


def main(arguments: argparse.Namespace) -> int:
    path, latest, main_one = arguments.checkpoint, None, None
    with progress() as start:
        try:
            latest, members = latest_of(path), members_of(path)
        except CheckpointError as error:
            listed, main_one = [], Findings(path, [str(error)])
        else:
            listed = inspect_run(path, members, start) if members else []
            if not members:
                main_one = inspect(path, start)
            elif latest and is_ours(latest):  # our loader takes that one, so it is the answer
                main_one = next(each for each in listed if each.path == latest)
    judged = [main_one] if main_one else listed
    if arguments.json:
        document = {"version": JSON_FORMAT, **(main_one.as_json() if main_one else {})}
        if listed:
            document |= {"checkpoints": [each.as_json() for each in listed]}
            document |= {"latest": latest and str(latest)}
        print(json.dumps(document, indent=1, allow_nan=False))
    else:
        if listed:
            inspect_text.say_run(path, listed, latest)
        if main_one:
            inspect_text.say_checkpoint(main_one)
    damage = [line for each in judged for line in each.damage]
    for line in damage[:MAX_COMPLAINTS]:
        streams.complain(one_line(line))
    if left := len(damage[MAX_COMPLAINTS:]):
        streams.complain(f"and {left:,} more, which --json lists")
    return max(each.status for each in judged)
