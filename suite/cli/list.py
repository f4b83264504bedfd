"""`sameloss list` prints the ids of the selected cases."""

import argparse

from sameloss.suite.cli import options
from sameloss.suite.run import catalogue


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_files(parser)
    options.add_selection(parser)


def main(arguments: argparse.Namespace) -> int:
    cases = options.selected_cases(arguments, options.settings_from(arguments))
    for case in catalogue.shard(cases, *arguments.shard) if arguments.shard else cases:
        print(case.id)
    return 0
