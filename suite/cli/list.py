"""`sameloss list`"""

import argparse

from sameloss.suite.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_selection(parser)


def main(arguments: argparse.Namespace) -> int:
    for case in options.selected_cases(arguments, options.settings_from(arguments)):
        print(case.id)
    return 0
