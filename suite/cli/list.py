"""`sameloss list` prints the ids of the selected cases."""

import argparse

from sameloss.suite.cli import options
from sameloss.suite.run import catalogue, labels


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_files(parser)
    options.add_selection(parser)
    parser.add_argument("--labels", action="store_true",
        help="follow each id with its number of ranks, its tiers and its framework")  # fmt: skip


def main(arguments: argparse.Namespace) -> int:
    cases = options.selected_cases(arguments, options.settings_from(arguments))
    for case in catalogue.shard(cases, *arguments.shard) if arguments.shard else cases:
        more = (labels.ranks_of(case), *labels.labels_of(case)) if arguments.labels else ()
        print(case.id, *more)
    return 0
