"""Parses the command line into a command and its arguments.

Each command is a module with `configure(parser)` and `main(arguments) -> exit status`. Only the one
that is asked for is imported, which keeps `--help` and `list` quick.
"""

import argparse
import difflib
import importlib
from pathlib import Path
from types import ModuleType

import sameloss

COMMANDS = {
    "run": "run the cases",
    "list": "print the ids of the cases, one a line",
    "reshard": "save in one framework and layout, and go on in another",
    "explore": "draw scenarios at random, and shrink those that fail",
    "record": "save an archive of checkpoints, for later builds to load",
    "replay": "resume each checkpoint of an archive with this build",
    "check": "tell whether your trainer resumes exactly, or matches another",
    "convert": "turn a checkpoint into whole tensors, for either framework",
    "inspect": "say what a checkpoint holds, and whether it is whole",
    "report": "merge runs and draw the report",
    "diff": "say what changed between two runs, or two checkpoints",
    "selftest": "plant faults, and show that each is caught",
    "doctor": "say what will run here, and why the rest will not",
}


def parse(argv: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="sameloss",
        description="Does a training run that is saved, killed and loaded go on to the same loss?",
        epilog="Exit status: 0 green, 1 red, 2 bad usage or nothing ran, 3 cannot tell.",
    )
    parser.add_argument("--version", action="version", version=sameloss.__version__)
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            command, own_parser = importlib.import_module(f"sameloss.suite.cli.{name}"), subparser
            command.configure(subparser)
    arguments, unknown = parser.parse_known_args(argv)
    while "files" in arguments and unknown and not unknown[0].startswith("-"):
        arguments.files.append(Path(unknown.pop(0)))  # argparse stops at the first option
    if unknown:
        options = [option for action in own_parser._actions for option in action.option_strings]
        near = difflib.get_close_matches(unknown[0].partition("=")[0], options, 1)
        own_parser.error(
            f"unknown argument {unknown[0]}" + (f": did you mean {near[0]}?" if near else "")
        )
    return command, arguments
