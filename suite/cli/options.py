"""Options that several commands share."""

import argparse
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

from sameloss.common.errors import UsageError, require
from sameloss.common.spec.scenario import TIERS, Case
from sameloss.suite.backend import FRAMEWORKS
from sameloss.suite.results import MAX_SHARDS
from sameloss.suite.run import case_files, catalogue
from sameloss.suite.settings import LAUNCHERS, Settings, word


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE.py",
        help="your own scenarios, in place of the suite's")  # fmt: skip


def add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", dest="patterns", action="append", default=[], metavar="PATTERN",
        help="only ids that contain it, or match it if it has a *; may be repeated")  # fmt: skip
    add("--tier", type=word, choices=TIERS, help="default: full, which includes quick")
    add("--framework", type=word, choices=FRAMEWORKS, help="only cases that need no other")
    add("--shard", type=_shard, metavar="I/N", help="only part I of N, counted from 1")


def add_interpreters(parser: argparse.ArgumentParser) -> None:
    for name in (*FRAMEWORKS, "paddleformers"):  # which needs an older Transformers than Torch's
        parser.add_argument(f"--{name}-python", metavar="PATH", help=f"the Python that has {name}")


def add_devices(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=word, metavar="auto|cpu|gpu|KIND",
        help="default: auto, the framework's devices where there are enough")  # fmt: skip
    add("--share-devices", action="store_true", default=None,
        help="put several ranks on one device where there are too few")  # fmt: skip


def add_execution(
    parser: argparse.ArgumentParser, seed: str = "in place of each recipe's own seed"
) -> None:
    add = parser.add_argument
    add_devices(parser)
    add("--out", type=Path, metavar="DIR", help="where the results go (default: results)")
    add("--seed", type=int, metavar="N", help=seed)
    add("--jobs", type=int, metavar="N", help="phases at a time (default: as many as fit)")
    add("--timeout", type=float, metavar="SECONDS",
        help=f"for each phase (default: {Settings.timeout:g})")  # fmt: skip
    add("--launcher", type=word, choices=LAUNCHERS, help="how ranks start (default: fork)")
    add("--no-workarounds", action="store_true", default=None,
        help="leave the frameworks' known bugs as a user would meet them")  # fmt: skip
    add("--fail-on-skip", action="store_true", default=None,
        help="count a case that skips as failed")  # fmt: skip
    add_interpreters(parser)


def add_verdict(parser: argparse.ArgumentParser, bisect: bool = True) -> None:
    add = parser.add_argument
    add("--expectations", type=Path, metavar="FILE", help="your own list of known failures")
    if bisect:
        add("--bisect", action="store_true",
            help="exit as `git bisect run` wants: 0 good, 1 bad, 125 cannot be tested")  # fmt: skip


def settings_from(arguments: argparse.Namespace) -> Settings:
    return Settings.from_environment(**vars(arguments))


def selected_cases(
    arguments: argparse.Namespace, settings: Settings, among: Sequence[Case] | None = None
) -> list[Case]:
    """Select among these cases, or else those of the user's files, or else the suite's."""
    among = among or case_files.load(arguments.files) or catalogue.all_cases()
    for pattern in arguments.patterns:
        if not catalogue.select([pattern], among=among):
            words = {part for case in among for part in case.id.split(".")}
            words |= {part.removeprefix("test_") for part in words}
            near = difflib.get_close_matches(pattern.strip("*").split(".")[-1], sorted(words), 1)
            listed = "`sameloss list` shows them all" if "files" in arguments else "leave out -k"
            hint = f"did you mean {near[0]}?" if near else listed
            raise UsageError(f"no case matches {pattern!r}: {hint}")
    cases = catalogue.select(arguments.patterns, settings.tier, settings.framework, among)
    require(cases, f"no case that matches is in the {settings.tier} tier of that framework")
    return cases


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise argparse.ArgumentTypeError(f"write I/N with 1 <= I <= N <= {MAX_SHARDS}, as in 2/4")
    return int(match[1]), int(match[2])
